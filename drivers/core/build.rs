//! Builds the guest as a static Linux program for each processor that this toolchain can, and lists
//! the compressed results for `src/guest.rs` to embed.
//!
//! `ERRAND_GUEST_TARGETS` names the Rust targets in place of that choice, with commas between. Each
//! of those must then build.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use flate2::Compression;
use flate2::write::DeflateEncoder;
use sha2::{Digest, Sha256};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The crates that the guest is made of. Their build scripts say where they are.
const CRATES: [&str; 3] = ["contract", "native", "guest"];

const PROFILE: &str = r#"
[profile.release]
opt-level = "s"
codegen-units = 1
panic = "abort"
strip = true

# These loop over every byte of a file.
[profile.release.package]
aho-corasick.opt-level = 3
errand-native.opt-level = 3
memchr.opt-level = 3
regex-automata.opt-level = 3
sha2.opt-level = 3
"#;

fn main() -> Result<()> {
    for name in ["ERRAND_GUEST_TARGETS", "CARGO_PROFILE_RELEASE_LTO"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let named = env::var("ERRAND_GUEST_TARGETS").ok();
    let targets = match &named {
        Some(list) => list.split_terminator(',').map(String::from).collect(),
        None => installed_targets()?,
    };
    let (workspace, mut list) = (write_workspace(&out_dir)?, String::new());
    for target in targets {
        match build(&workspace, &target) {
            Ok(program) => list += &pack(&program, machine(&target), &out_dir)?,
            Err(why) if named.is_some() => return Err(why),
            Err(why) => why.to_string().lines().for_each(|it| println!("cargo::warning={it}")),
        }
    }
    if list.is_empty() && named.is_none() {
        println!(
            "cargo::warning=This errand has no guest, so its sandboxes and remote targets will be \
             slow, and have no checkpoints or egress. Run `rustup target add \
             x86_64-unknown-linux-musl aarch64-unknown-linux-musl`, and build again."
        );
    }
    Ok(fs::write(out_dir.join("guests.rs"), format!("&[{list}]"))?)
}

/// The processor of a Rust target, as `uname -m` names it.
fn machine(target: &str) -> &str {
    match target.split('-').next().unwrap_or(target) {
        "armv7" => "armv7l",
        "powerpc64le" => "ppc64le",
        "riscv64gc" => "riscv64",
        same => same,
    }
}

/// One target for each processor. A musl target needs no C toolchain, so it is preferred.
fn installed_targets() -> Result<Vec<String>> {
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let libraries = Path::new(String::from_utf8(sysroot)?.trim()).join("lib/rustlib");
    println!("cargo::rerun-if-changed={}", libraries.display());
    let (host, mut chosen) = (env::var("HOST")?, BTreeMap::new());
    for entry in fs::read_dir(libraries)? {
        let entry = entry?;
        let target = entry.file_name().to_string_lossy().into_owned();
        if !entry.path().join("lib").is_dir() {
            continue;
        } else if target.contains("-linux-musl") {
            chosen.insert(machine(&target).to_owned(), target);
        } else if target.contains("-linux-gnu") && (target == host || linker(&target).is_some()) {
            chosen.entry(machine(&target).to_owned()).or_insert(target);
        }
    }
    Ok(chosen.into_values().collect())
}

fn linker_variable(target: &str) -> String {
    format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"))
}

/// What links for `target`, if that is known and is not the host's own linker.
fn linker(target: &str) -> Option<String> {
    if let Ok(chosen) = env::var(linker_variable(target)) {
        return Some(chosen);
    } else if target.contains("-linux-musl") {
        return Some("rust-lld".into());
    }
    let gcc = format!("{}-gcc", target.replace("-unknown", ""));
    env::split_paths(&env::var_os("PATH")?).any(|dir| dir.join(&gcc).exists()).then_some(gcc)
}

/// Makes a workspace around the three crates, wherever cargo has put them, and returns its path.
fn write_workspace(out_dir: &Path) -> Result<PathBuf> {
    // Cargo runs this script once for each profile and set of features. They share one build.
    let build_dir = out_dir.ancestors().find(|dir| dir.join("CACHEDIR.TAG").exists());
    let workspace = build_dir.unwrap_or(out_dir).join("guest");
    let source = |name: &str| env::var(format!("DEP_ERRAND_{}_DIR", name.to_uppercase()));
    let guest = source("guest")?;
    let mut manifest = format!(
        "[workspace]\n[package]\nname = 'embedded'\nedition = '2024'\n\
         [[bin]]\nname = 'embedded-guest'\npath = {:?}\n\
         [dependencies]\nerrand-guest.path = {guest:?}\n{PROFILE}\n[patch.crates-io]\n",
        format!("{guest}/src/main.rs"),
    );
    for name in CRATES {
        writeln!(manifest, "errand-{name}.path = {:?}", source(name)?)?;
        println!("cargo::rerun-if-changed={}", source(name)?);
    }
    fs::create_dir_all(&workspace)?;
    fs::write(workspace.join("Cargo.toml"), manifest)?;
    // The guest gets the versions that errand was tested with.
    let mut locks = Path::new(&guest).ancestors().map(|dir| dir.join("Cargo.lock"));
    if let Some(lock) = locks.find(|lock| lock.exists()) {
        println!("cargo::rerun-if-changed={}", lock.display());
        fs::write(workspace.join("Cargo.lock"), fs::read(lock)?)?;
    }
    Ok(workspace)
}

/// Returns the program.
fn build(workspace: &Path, target: &str) -> Result<Vec<u8>> {
    let cargo = |offline: bool| {
        let mut cargo = Command::new(env::var("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--quiet", "--release", "--target", target, "--target-dir", "."]);
        cargo.args(offline.then_some("--offline")).current_dir(workspace);
        // What was chosen for errand's own build, such as clippy or a newer processor, stays there.
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CARGO_BUILD_BUILD_DIR");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
        cargo.envs(linker(target).map(|linker| (linker_variable(target), linker))).output()
    };
    // Cargo does not say whether it may use the network, and errand's own build has nearly always
    // fetched all that the guest needs.
    let mut output = cargo(true)?;
    if !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("offline") {
        output = cargo(false)?;
    }
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("The guest for {target} could not be built:\n{said}").into());
    }
    Ok(fs::read(workspace.join(target).join("release/embedded-guest"))?)
}

/// Compresses a program into `out_dir`, and returns the Rust expression that describes it.
fn pack(program: &[u8], machine: &str, out_dir: &Path) -> Result<String> {
    let mut packed = DeflateEncoder::new(Vec::new(), Compression::default());
    packed.write_all(program)?;
    let path = out_dir.join(format!("guest-{machine}.deflate"));
    fs::write(&path, packed.finish()?)?;
    let (size, sha256) = (program.len(), hex::encode(Sha256::digest(program)));
    Ok(format!(
        "Guest {{ machine: {machine:?}, size: {size}, sha256: {sha256:?}, packed: include_bytes!({path:?}) }},"
    ))
}
