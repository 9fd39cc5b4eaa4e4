//! Sets up a sandbox around the process that will be its first, and drops that process's
//! privileges.
//!
//! No other process is in the sandbox yet. So before the change of root, a path in the image is
//! safe to use once it has been checked not to be a link. After the change, no link can lead out.
#![allow(unsafe_code, reason = "some of these system calls have no wrapper")]

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use errand_contract::plain_cause;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive,
    mount_change, unmount,
};
use rustix::net::{AddressFamily, SocketType};

use super::{GUEST, OWN, Plan, UPPER, ids};

/// Docker's defaults: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
/// NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP. They count only inside.
const CAPABILITIES: [libc::c_ulong; 14] = [0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Paths that are made read-only here, or hidden below. If errand runs as root, the sandbox's root
/// is the real root, and the kernel would let it change or read them.
const READ_ONLY: [&str; 5] =
    ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"];
const HIDDEN: &str = "/proc/kcore /proc/keys /proc/timer_list /proc/sched_debug /proc/latency_stats \
    /proc/kpagecount /proc/kpageflags /proc/kpagecgroup /proc/vmallocinfo /proc/slabinfo /proc/acpi \
    /proc/scsi /proc/asound /proc/driver /sys/firmware /sys/devices/virtual/powercap";
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Names the step in its error.
fn error_context<E: Into<io::Error>>(what: &str) -> impl Fn(E) -> io::Error {
    move |why| io::Error::other(format!("cannot {what}: {}", plain_cause(&why.into())))
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(super) fn enter(plan: &Plan, groups: &[File], monitor: &OwnedFd) -> io::Result<Infallible> {
    // Ignore failures to join a cgroup: errand checks separately which limits apply.
    groups.iter().for_each(|mut group| _ = group.write_all(b"0"));
    let namespaces =
        libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    ids::unshare(namespaces)
        .map_err(error_context("make a user namespace's mounts and network"))?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let guest = std::env::current_exe()?;
    mount_layers(plan).map_err(error_context("mount the image with overlayfs"))?;
    mount_the_system(plan, &guest).map_err(error_context("mount /dev and /proc"))?;
    rustix::process::pivot_root(".", ".").map_err(error_context("change the root"))?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    start_the_network().map_err(error_context("start the loopback"))?;
    protect_kernel_paths().map_err(error_context("cover the kernel's files"))?;
    add_files(plan).map_err(error_context("add errand's files"))?;
    give_up_rights(plan).map_err(error_context("filter system calls"))?;
    rustix::stdio::dup2_stdin(monitor)?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null).and_then(|()| rustix::stdio::dup2_stderr(&null))?;
    // Run the guest from its read-only mount, so that no `/proc/PID/exe` in the sandbox gives write
    // access to the host's file.
    let mut init = Command::new(GUEST);
    init.arg("sandbox-init")
        .arg(serde_json::to_string(&(&plan.entrypoint, &plan.own_directories))?);
    init.env_clear().envs(plan.env.iter().filter_map(|it| it.split_once('=')));
    Err(error_context("start the first process")(init.current_dir(&plan.cwd).exec()))
}

/// Mounts the layers with overlayfs, and makes the new root the working directory.
fn mount_layers(plan: &Plan) -> io::Result<()> {
    // An overlay's root takes its owner and mode from the upper layer alone, so copy the image's.
    if fs::create_dir(UPPER).is_ok() {
        let top =
            plan.store.join(plan.layers.first().ok_or(io::ErrorKind::NotFound)?).metadata()?;
        let _ = chown(UPPER, Some(top.uid()), Some(top.gid()));
        fs::set_permissions(UPPER, top.permissions())?;
    }
    let _ = fs::create_dir("work");
    // Use short paths, since the options must fit one page, and a comma or a colon in a path would
    // break them.
    let own = File::open(".")?;
    let here = format!("/proc/self/fd/{}", own.as_raw_fd());
    // Without `volatile`, the end of each sandbox would wait until the whole disk is written.
    let options = format!(
        "userxattr,lowerdir={},upperdir={here}/{UPPER},workdir={here}/work{}",
        plan.layers.join(":"),
        if plan.lifetime.is_none() { ",volatile" } else { "" }
    );
    std::env::set_current_dir(&plan.store)?;
    mount("overlay", &plan.directory, "overlay", MountFlags::NODEV, &*CString::new(options)?)?;
    std::env::set_current_dir(&plan.directory)
}

fn mount_the_system(plan: &Plan, guest: &Path) -> io::Result<()> {
    for name in ["dev", "proc", "sys"] {
        if !fs::symlink_metadata(name).is_ok_and(|it| it.is_dir()) {
            let _ = fs::remove_file(name);
            fs::create_dir(name)?;
        }
    }
    mount("tmpfs", "dev", "tmpfs", MountFlags::NOSUID, c"mode=755,size=64m")?;
    let devices = DEVICES.map(|name| format!("/dev/{name}"));
    let shown = devices.iter().map(|it| (Path::new(it), &**it)).chain([(guest, GUEST)]);
    for (source, target) in shown.filter(|it| it.0.exists()) {
        File::create(&target[1..])?;
        mount_bind(source, &target[1..])?;
        // A device on a read-only mount can still be written to, but the host's file cannot be
        // changed.
        make_read_only(&target[1..])?;
    }
    LINKS.iter().try_for_each(|(name, target)| symlink(target, Path::new("dev").join(name)))?;
    ["dev/pts", "dev/shm", &OWN[1..]].iter().try_for_each(fs::create_dir)?;
    let terminals = c"newinstance,ptmxmode=0666,mode=620";
    mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    let size = plan.shared_memory;
    let options = CString::new(format!("mode=1777,size={size},nr_inodes={}", size / 16384))?;
    mount("tmpfs", "dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options)?;
    mount("proc", "proc", "proc", INERT, None::<&CStr>)?;
    // Runtimes such as Java's read their limits from the cgroups. Few programs need either mount,
    // so a failure to mount is ignored.
    if mount("sysfs", "sys", "sysfs", INERT | MountFlags::RDONLY, None::<&CStr>).is_ok()
        && mount_bind_recursive("/sys/fs/cgroup", "sys/fs/cgroup").is_ok()
    {
        make_read_only("sys/fs/cgroup")?;
    }
    Ok(())
}

/// Makes a mount read-only, along with the mounts below it.
fn make_read_only(path: &str) -> io::Result<()> {
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let (path, attributes) = (CString::new(path)?, [MOUNT_ATTR_RDONLY, 0, 0, 0]);
    let [here, flags] = [libc::AT_FDCWD, libc::AT_RECURSIVE].map(libc::c_long::from);
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&attributes));
    // SAFETY: it is a plain system call, on memory that outlives it.
    checked(unsafe { libc::syscall(call, here, path.as_ptr(), flags, attributes.as_ptr(), size) })
}

fn start_the_network() -> io::Result<()> {
    rustix::system::sethostname(b"sandbox")?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the request is plain numbers, and the kernel only reads it.
    checked(unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        (request.ifr_name[0], request.ifr_name[1]) = (b'l' as _, b'o' as _);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request).into()
    })?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

fn protect_kernel_paths() -> io::Result<()> {
    for path in READ_ONLY.into_iter().filter(|it| Path::new(it).exists()) {
        mount_bind(path, path)?;
        make_read_only(path)?;
    }
    for path in HIDDEN.split_whitespace() {
        match fs::symlink_metadata(path) {
            Ok(found) if found.is_dir() => {
                mount("tmpfs", path, "tmpfs", INERT | MountFlags::RDONLY, None::<&CStr>)?
            }
            Ok(_) => mount_bind("/dev/null", path)?,
            Err(_) => {}
        }
    }
    Ok(())
}

/// Adds the plan's files. Those in `/etc` are mounts, as under Docker, so commands can edit them
/// and snapshots do not include them.
fn add_files(plan: &Plan) -> io::Result<()> {
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    ["/etc", &plan.cwd]
        .iter()
        .try_for_each(|it| DirBuilder::new().recursive(true).mode(0o755).create(it))?;
    let _ = symlink("/proc/mounts", "/etc/mtab");
    for (name, text, is_in_etc) in &plan.files {
        let (own, place) = (Path::new(OWN).join(name), Path::new("/etc").join(name));
        fs::write(&own, text)?;
        if *is_in_etc {
            if !place.symlink_metadata().is_ok_and(|it| it.is_file()) {
                let _ = fs::remove_file(&place);
                File::create(&place)?;
            }
            mount_bind(own, place)?;
        }
    }
    Ok(())
}

fn give_up_rights(plan: &Plan) -> io::Result<()> {
    const KEYCTL_JOIN_SESSION_KEYRING: libc::c_long = 1;
    const CLOSE_RANGE_CLOEXEC: libc::c_long = 4;
    let none: libc::c_ulong = 0;
    rustix::process::setsid()?;
    // SAFETY: these are plain system calls, on memory that outlives them.
    unsafe {
        // Drop the login's groups and keyring, and the descriptors that errand's own parent left
        // open. `setgroups` fails in a namespace with one user, which is ignored.
        libc::setgroups(0, std::ptr::null());
        libc::syscall(libc::SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, none);
        let (first, last) = (none + 3, libc::c_ulong::from(u32::MAX));
        checked(libc::syscall(libc::SYS_close_range, first, last, CLOSE_RANGE_CLOEXEC))?;
        // Shrink the bounding set, so that the next exec gives root only `CAPABILITIES`.
        for capability in (0..64).filter(|it| !CAPABILITIES.contains(it)) {
            if libc::prctl(libc::PR_CAPBSET_DROP, capability, none, none, none) < 0 {
                // EINVAL means that the kernel has no capability with this number.
                let why = io::Error::last_os_error();
                if why.raw_os_error() != Some(libc::EINVAL) {
                    return Err(why);
                }
            }
        }
        for filter in &plan.filters {
            let (len, filter) = ((filter.len() / 8) as u16, filter.as_ptr().cast_mut().cast());
            let (mode, program) = (libc::SECCOMP_MODE_FILTER, libc::sock_fprog { len, filter });
            checked(libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(mode), &program).into())?;
        }
    }
    if !plan.may_gain_privileges {
        rustix::thread::set_no_new_privs(true)?;
    }
    Ok(())
}
