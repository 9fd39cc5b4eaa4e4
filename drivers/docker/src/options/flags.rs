//! Reads flags of `docker run`. The engine's API takes fields, so each flag needs translating.

use std::ops::RangeInclusive;

use bollard::models::{DeviceMapping, DeviceRequest, PortBinding};
use errand_core::Settings;

use super::RunFlags;

type Parsed<T = ()> = Result<T, String>;

const SUPPORTED: &str = "--gpus, --network, --add-host, --device, --shm-size, --cap-add, -p, -v, \
    -e, --user and --runtime";

impl RunFlags {
    pub(super) fn parse(&mut self, words: &[String], settings: &Settings) -> Parsed {
        let mut words = words.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let (flag, attached) = split_flag(word)?;
            let mut value = || {
                let value = attached.or_else(|| words.next()).filter(|value| !value.is_empty());
                value.ok_or_else(|| format!("{flag} needs a value"))
            };
            let host = &mut self.host;
            match flag {
                "--gpus" => host.device_requests.get_or_insert_default().push(gpus(value()?)?),
                "--network" | "--net" => {
                    if host.network_mode.replace(value()?.into()).is_some() {
                        return Err("--network is there twice: keep one".into());
                    }
                }
                "--add-host" => {
                    host.extra_hosts.get_or_insert_default().push(value()?.replacen('=', ":", 1));
                }
                "--device" => host.devices.get_or_insert_default().push(device(value()?)?),
                "--shm-size" => host.shm_size = Some(size(value()?)?),
                "--cap-add" => host.cap_add.get_or_insert_default().push(value()?.to_uppercase()),
                "--runtime" => host.runtime = Some(value()?.into()),
                "-p" | "--publish" => self.publish(value()?)?,
                "-v" | "--volume" => self.mount(value()?, settings)?,
                "-u" | "--user" => self.user = Some(value()?.into()),
                "-e" | "--env" => {
                    let variable = value()?;
                    match variable.split_once('=') {
                        Some((name, value)) => self.set(name, value)?,
                        None => self.forward(variable, settings)?,
                    }
                }
                _ => {
                    return Err(format!(
                        "{flag} is not supported: remove it. These are: {SUPPORTED}"
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Parsed {
        check_variable(name, value)?;
        self.env.insert(name.into(), value.into());
        Ok(())
    }

    pub(super) fn forward(&mut self, name: &str, settings: &Settings) -> Parsed {
        check_variable(name, "")?;
        if let Some(value) = settings.variable(name) {
            check_variable(name, &value)?;
            self.forwarded.insert(name.into(), value);
        }
        Ok(())
    }

    pub(super) fn mount(&mut self, text: &str, settings: &Settings) -> Parsed {
        let parts: Vec<&str> = text.split(':').collect();
        let (target, bind) = match parts[..] {
            [target] if target.starts_with('/') => (target, None),
            [source, target] | [source, target, _]
                if !source.is_empty() && target.starts_with('/') =>
            {
                let rest = &text[source.len()..];
                let is_path = source.starts_with(['~', '.']) || source.contains('/');
                let source = if is_path { host_path(source, settings)? } else { source.into() };
                if source.contains(':') {
                    return Err(format!(
                        "the engine cannot mount {source:?}: use a path with no ':'"
                    ));
                }
                (target, Some(source + rest))
            }
            _ => return Err(format!("write {text:?} as SOURCE:/TARGET or SOURCE:/TARGET:ro")),
        };
        match self.mounts.insert(target.trim_end_matches('/').into(), bind) {
            Some(_) => Err(format!("{target} is mounted twice: keep one")),
            None => Ok(()),
        }
    }

    fn publish(&mut self, text: &str) -> Parsed {
        let wrong = || format!("write -p {text:?} as [ADDRESS:][HOST_PORT:]PORT[/PROTOCOL]");
        let (mapping, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let mut parts = mapping.rsplitn(3, ':');
        let inside = parts.next().and_then(ports).ok_or_else(wrong)?;
        let outside = parts.next().unwrap_or("");
        let address = parts.next().unwrap_or("").trim_matches(['[', ']']);
        let range = ports(outside);
        let fits = range.as_ref().is_some_and(|range| [1, range.len()].contains(&inside.len()));
        if !(outside.is_empty() || fits) || !["tcp", "udp", "sctp"].contains(&protocol) {
            return Err(wrong());
        }
        let mut paired = range.filter(|range| range.len() == inside.len());
        for port in inside {
            let pair = paired.as_mut().and_then(Iterator::next);
            let host_port = Some(pair.map_or(outside.to_owned(), |port| port.to_string()));
            let bindings = self.host.port_bindings.get_or_insert_default();
            let of_port = bindings.entry(format!("{port}/{protocol}")).or_default();
            of_port
                .get_or_insert_default()
                .push(PortBinding { host_ip: Some(address.into()), host_port });
        }
        Ok(())
    }
}

/// Makes a path on the host absolute, as a shell and the `docker` CLI would between them.
pub(super) fn host_path(path: &str, settings: &Settings) -> Parsed<String> {
    let expanded = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => {
            settings.variable("HOME").ok_or("HOME is not set, so write the path without '~'")?
                + rest
        }
        _ => path.to_owned(),
    };
    let absolute = std::path::absolute(expanded).map_err(|why| format!("{path}: {why}"))?;
    let text = absolute.into_os_string().into_string();
    text.map_err(|path| format!("the engine cannot mount {path:?}: use a path in UTF-8"))
}

/// Splits `--flag=value` and `-fvalue`. An error quotes no value, which may be a secret.
fn split_flag(word: &str) -> Parsed<(&str, Option<&str>)> {
    let (flag, value) = match word.split_at_checked(2) {
        Some(("--", _)) => word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v))),
        Some((flag, "")) if flag.starts_with('-') => (flag, None),
        Some((flag, rest)) if flag.starts_with('-') => {
            (flag, Some(rest.strip_prefix('=').unwrap_or(rest)))
        }
        _ => return Err("an item is neither a flag nor a flag's value: remove it".into()),
    };
    if flag.contains(' ') || word.get(2..3) == Some(" ") {
        let flag = flag.split(' ').next().unwrap_or(flag);
        return Err(format!("make {flag} and its value two items of the list"));
    }
    Ok((flag, value))
}

fn check_variable(name: &str, value: &str) -> Parsed {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err("the name of a variable is empty, or holds '=' or a NUL: mend it".into());
    }
    if value.contains('\0') {
        return Err(format!("the value of {name} holds a NUL: remove it"));
    }
    Ok(())
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

pub(super) fn size(text: &str) -> Parsed<i64> {
    let lower = text.to_ascii_lowercase();
    let bare = lower.trim_end_matches('b').trim_end_matches('i');
    let unit = ['k', 'm', 'g', 't'].into_iter().zip(1..).find(|(unit, _)| bare.ends_with(*unit));
    let (number, power) = unit.map_or((bare, 0), |(_, power)| (&bare[..bare.len() - 1], power));
    let bytes = number.parse::<f64>().map(|number| number * 1024f64.powi(power)).ok();
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as i64)
        .ok_or_else(|| format!("write --shm-size {text:?} like 512m or 2g"))
}

fn device(text: &str) -> Parsed<DeviceMapping> {
    let is_access = |word: &str| !word.is_empty() && word.chars().all(|c| "rwm".contains(c));
    let (outside, inside, access) = match text.split(':').collect::<Vec<_>>()[..] {
        [path] => (path, path, "rwm"),
        [path, access] if is_access(access) => (path, path, access),
        [outside, inside] => (outside, inside, "rwm"),
        [outside, inside, access] => (outside, inside, access),
        _ => ("", "", ""),
    };
    if !(outside.starts_with('/') && inside.starts_with('/') && is_access(access)) {
        return Err(format!("write --device {text:?} as /DEVICE[:/TARGET][:rwm]"));
    }
    Ok(DeviceMapping {
        path_on_host: Some(outside.into()),
        path_in_container: Some(inside.into()),
        cgroup_permissions: Some(access.into()),
    })
}

/// Reads fields such as `all`, `count=2` and `"device=0,1"`. A word with no key that follows a
/// list continues that list, so the quotes that the `docker` CLI needs are optional.
fn gpus(text: &str) -> Parsed<DeviceRequest> {
    let wrong = || format!("write --gpus {text:?} as all, a count, or device=0,1");
    let mut request = DeviceRequest::default();
    let mut capabilities = vec!["gpu".to_owned()];
    let mut key = "count";
    for field in text.split(',').map(|field| field.trim_matches(['"', '\''])) {
        let value;
        (key, value) = field.split_once('=').unwrap_or((key, field));
        match (key, value) {
            (_, "") => return Err(wrong()),
            ("count", _) if request.count.is_some() => return Err(wrong()),
            ("count", "all") => request.count = Some(-1),
            ("count", _) => request.count = Some(value.parse::<u16>().map_err(|_| wrong())?.into()),
            ("device", _) => request.device_ids.get_or_insert_default().push(value.into()),
            ("capabilities", _) => capabilities.push(value.into()),
            ("driver", _) => request.driver = Some(value.into()),
            _ => return Err(wrong()),
        }
    }
    if request.device_ids.is_none() {
        request.count.get_or_insert(1);
    }
    Ok(DeviceRequest { capabilities: Some(vec![capabilities]), ..request })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(line: &str) -> Parsed<RunFlags> {
        let mut settings = Settings::default();
        settings.set_variable("HOME", "/home/me");
        let words: Vec<String> = line.split('|').map(String::from).collect();
        let mut run = RunFlags::default();
        run.parse(&words, &settings).map(|()| run)
    }

    fn host(line: &str) -> Value {
        serde_json::to_value(parse(line).unwrap().host).unwrap()
    }

    #[test]
    fn gpus_become_device_requests() {
        let request = |line| host(line)["DeviceRequests"][0].clone();
        assert_eq!(request("--gpus|all"), json!({"Count": -1, "Capabilities": [["gpu"]]}));
        assert_eq!(request("--gpus=2")["Count"], 2);
        let listed = json!({"DeviceIDs": ["0", "1"], "Capabilities": [["gpu", "utility"]]});
        assert_eq!(request("--gpus|\"device=0,1\",capabilities=utility"), listed);
    }

    #[test]
    fn ports_are_read_in_every_form() {
        let bound = |ip, port| json!([{"HostIp": ip, "HostPort": port}]);
        assert_eq!(host("-p80")["PortBindings"], json!({"80/tcp": bound("", "")}));
        assert_eq!(host("-p|[::1]:53:5353/udp")["PortBindings"]["5353/udp"], bound("::1", "53"));
        assert_eq!(host("-p=127.0.0.1::80")["PortBindings"]["80/tcp"], bound("127.0.0.1", ""));
        assert_eq!(host("--publish|90-91:80-81")["PortBindings"]["81/tcp"], bound("", "91"));
        assert_eq!(host("-p|90-99:80")["PortBindings"]["80/tcp"], bound("", "90-99"));
    }

    #[test]
    fn sizes_have_binary_units() {
        for (text, bytes) in [("100", 100), ("2k", 2048), ("1.5G", 3 << 29), ("1MiB", 1 << 20)] {
            assert_eq!(size(text), Ok(bytes));
        }
    }

    #[test]
    fn sources_of_mounts_are_expanded_unless_they_name_a_volume() {
        let mounts = parse("-v|~/a b:/a/:ro|-v|cache:/b|-v|/c").unwrap().mounts;
        assert_eq!(mounts["/a"].as_deref(), Some("/home/me/a b:/a/:ro"));
        assert_eq!(mounts["/b"].as_deref(), Some("cache:/b"));
        assert_eq!(mounts["/c"], None);
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name_without_its_secret() {
        for (line, named) in [
            ("--privileged", "--privileged is not supported"),
            ("--label=hunter2", "--label is not supported"),
            ("--gpus all", "--gpus and its value"),
            ("-e A=hunter2", "-e and its value"),
            ("--user", "--user needs a value"),
            ("A=hunter2", "neither a flag"),
            ("-é", "neither a flag"),
            ("-e|=hunter2", "name of a variable"),
            ("-p|90-92:80-81", "-p"),
            ("-p|99999", "-p"),
            ("--gpus|0,1", "--gpus"),
            ("--shm-size|nan", "--shm-size"),
            ("--device|sda", "--device"),
            ("-v|a:b", "SOURCE:/TARGET"),
            ("-v|a:/b|-v|c:/b/", "mounted twice"),
        ] {
            let error = parse(line).err().unwrap();
            assert!(error.contains(named) && !error.contains("hunter2"), "{line}: {error}");
        }
    }
}
