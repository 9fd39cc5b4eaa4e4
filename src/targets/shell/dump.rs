//! Reads the state that `dump.bash` or `dump.sh` wrote. The command could have written anything
//! there, so a dump that does not parse is ignored entirely.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::state::{State, Variable, is_remembered};
use super::words::{MAX_ENTRIES, lines};

pub(super) fn parse(dump: &[u8]) -> Option<State> {
    let sections: Vec<&[u8]> = dump.splitn(9, |byte| *byte == 0).collect();
    let [cwd, umask, variables, exports, aliases, names, functions, b"end", _] = sections[..]
    else {
        return None;
    };
    let mut state = State {
        cwd: cwd.to_vec(),
        umask: u32::from_str_radix(str::from_utf8(umask).ok()?.trim(), 8)
            .ok()
            .map(|mask| mask & 0o777),
        functions: split_functions(names, functions)?,
        ..State::default()
    };
    let variables = lines(variables)?;
    let is_marked = variables.iter().any(|line| line.unquoted.ends_with(b" __errand_one=\x01\x01"));
    let own =
        |value: &[u8]| if is_marked { unmarked(value) } else { Bytes::copy_from_slice(value) };
    for line in variables.into_iter().chain(lines(exports)?) {
        let (words, value) = split_assignment(&line.unquoted);
        let words = String::from_utf8_lossy(words);
        let (flags, name) = match words.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["declare", flags, name] => {
                (flags.replace(|c: char| !c.is_ascii_alphabetic(), ""), name)
            }
            ["shopt", setting, "extglob"] => {
                state.extglob = setting == "-s";
                continue;
            }
            ["export", name] => ("x".into(), name),
            [name] => (String::new(), name),
            _ => continue,
        };
        if name == "__errand_note" {
            state.note = value.unwrap_or_default().to_vec();
        }
        let mut variable = Variable { flags, value: value.map(own) };
        if variable.is_array() {
            variable.value = split_assignment(line.raw).1.map(own);
        }
        if is_remembered(name) {
            state.variables.insert(name.to_owned(), variable);
        }
    }
    for line in lines(aliases)? {
        let (words, value) = split_assignment(&line.unquoted);
        let name = words.rsplit(|byte| *byte == b' ').next()?;
        state.aliases.insert(name.to_vec(), Bytes::copy_from_slice(value?));
    }
    Some(state)
}

/// Removes the escape byte 0x01 that an old bash puts before each 0x01 and 0x7f.
fn unmarked(value: &[u8]) -> Bytes {
    let mut bytes = value.iter().copied().peekable();
    let next = || match bytes.next()? {
        1 => bytes.next_if(|next| matches!(next, 1 | 127)).or(Some(1)),
        byte => Some(byte),
    };
    std::iter::from_fn(next).collect()
}

fn split_assignment(line: &[u8]) -> (&[u8], Option<&[u8]>) {
    match memchr::memchr(b'=', line) {
        Some(index) => (&line[..index], Some(&line[index + 1..])),
        None => (line, None),
    }
}

/// `names` is the output of `declare -F`, and `text` that of `declare -f`, in the same order.
fn split_functions(names: &[u8], text: &[u8]) -> Option<BTreeMap<Vec<u8>, Bytes>> {
    let names = names
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.splitn(3, |byte| *byte == b' ').nth(2));
    let mut starts = Vec::new();
    let mut from = 0;
    for name in names {
        if starts.len() == MAX_ENTRIES {
            return None;
        }
        let header = [name, b" () \n{"].concat();
        let start = memchr::memmem::find_iter(&text[from..], &header).find_map(|offset| {
            let before = &text[..from + offset];
            let before = before.strip_suffix(b"function ").unwrap_or(before);
            (before.is_empty() || before.ends_with(b"\n")).then_some(before.len())
        })?;
        starts.push((name, start));
        from = start + header.len();
    }
    let ends = starts.iter().skip(1).map(|(_, start)| *start).chain([text.len()]);
    let definitions =
        starts.iter().zip(ends).filter(|((name, _), _)| !name.starts_with(b"__errand_"));
    Some(
        definitions
            .map(|((name, start), end)| (name.to_vec(), Bytes::copy_from_slice(&text[*start..end])))
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUMP: &[u8] = b"/a b\x000027\n\0declare -x A=\"1\"\ndeclare -ir UID=\"0\"\ndeclare -a b=([0]=\"x y\")\n\0\0\
        alias ll='ls -l'\n\0declare -fx f\ndeclare -f gf\n\0f () \n{ \n    :\n}\ndeclare -fx f\ngf () \n{ \n    f\n}\n\0end\0";

    #[test]
    fn a_dump_gives_each_part_of_the_state() {
        let state = parse(DUMP).unwrap();
        assert_eq!((&state.cwd[..], state.umask), (&b"/a b"[..], Some(0o27)));
        assert_eq!(state.variables.keys().collect::<Vec<_>>(), ["A", "b"]);
        assert_eq!(state.exported("A").unwrap(), "1");
        assert_eq!(state.variables["b"].value.as_ref().unwrap(), "([0]=\"x y\")");
        assert_eq!(state.aliases[&b"ll"[..]], "ls -l");
        assert_eq!(state.functions[&b"f"[..]], "f () \n{ \n    :\n}\ndeclare -fx f\n");
        assert_eq!(state.functions[&b"gf"[..]], "gf () \n{ \n    f\n}\n");
    }

    #[test]
    fn the_marks_of_bash_3_are_taken_out() {
        let value = |one: &str| {
            let listing = format!(
                "shopt -s extglob\ndeclare -x A=\"\x01\x01\x01\x7f\"\ndeclare -- __errand_one=\"{one}\"\n"
            );
            let state = parse(format!("/\x00022\0{listing}\0\0\0\0\0end\0").as_bytes()).unwrap();
            assert!(state.extglob);
            state.exported("A").unwrap()
        };
        assert_eq!(value("\x01\x01"), "\x01\x7f");
        assert_eq!(value("\x01"), "\x01\x01\x01\x7f");
    }

    #[test]
    fn a_dump_that_is_cut_anywhere_is_no_dump() {
        assert!((0..DUMP.len()).all(|length| parse(&DUMP[..length]).is_none()));
    }
}
