//! The system calls that the sandbox may not make.
//!
//! They are those that Docker's default profile closes, less what debuggers and browsers need:
//! `personality`, new user namespaces, and the choice of a NUMA node for one's own memory. Mounts
//! stay closed inside a new namespace too.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

#[rustfmt::skip]
const CLOSED: &[c_long] = &[
    // Mounts, and other processes' namespaces.
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig,
    SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_setns, SYS_open_by_handle_at,
    // Large parts of the kernel that few programs need.
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_io_uring_setup, SYS_io_uring_enter,
    SYS_io_uring_register, SYS_fanotify_init, SYS_vmsplice,
    // The keyrings, which no namespace separates.
    SYS_keyctl, SYS_add_key, SYS_request_key,
    // Other processes' memory and descriptors.
    SYS_kcmp, SYS_pidfd_getfd, SYS_process_madvise, SYS_move_pages, SYS_migrate_pages,
    // The machine.
    SYS_acct, SYS_reboot, SYS_kexec_load, SYS_init_module, SYS_finit_module, SYS_delete_module,
    SYS_swapon, SYS_swapoff, SYS_syslog, SYS_quotactl, SYS_settimeofday, SYS_clock_settime,
    SYS_vhangup, SYS_lookup_dcookie, SYS_nfsservctl,
    // `quotactl_fd`, `statmount`, `listmount`, the three `lsm_` calls, `open_tree_attr` and
    // `listns`, whose numbers are the same on every processor.
    443, 457, 458, 459, 460, 461, 467, 470,
];

#[cfg(target_arch = "x86_64")]
const CLOSED_HERE: &[c_long] =
    &[SYS_kexec_file_load, SYS_iopl, SYS_ioperm, SYS_uselib, SYS_ustat, SYS_sysfs, SYS__sysctl];
/// `kexec_file_load`.
#[cfg(not(target_arch = "x86_64"))]
const CLOSED_HERE: &[c_long] = &[294];

/// A network namespace does not confine the other families. vsock, for one, reaches the hypervisor.
const FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

/// The filter as bubblewrap takes it. `None` on a processor that seccompiler does not know. A
/// program for another processor, such as 32-bit x86, is killed at its first call, since its
/// numbers differ.
pub fn filter() -> Option<Vec<u8>> {
    let is = |argument, test, value: c_int| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64).ok()
    };
    let other_family = FAMILIES.iter().map(|family| is(0, Ne, *family)).collect::<Option<_>>()?;
    // A process that creates a namespace administers its network, and could reach netfilter's code.
    let firewall = vec![is(0, Eq, AF_NETLINK)?, is(2, Eq, NETLINK_NETFILTER)?];
    let sockets = vec![SeccompRule::new(other_family).ok()?, SeccompRule::new(firewall).ok()?];
    let mut rules = BTreeMap::from([(SYS_socket, sockets.clone()), (SYS_socketpair, sockets)]);
    rules.extend(CLOSED.iter().chain(CLOSED_HERE).map(|call| (*call, Vec::new())));
    if cfg!(target_arch = "x86_64") {
        // The x32 interface has the same calls with this bit set, and a few under numbers of their
        // own.
        const X32: c_long = 1 << 30;
        let twins = Vec::from_iter(rules.keys().copied().chain([528, 532, 533]));
        rules.extend(twins.into_iter().map(|call| (call | X32, Vec::new())));
    }
    compile(rules, EPERM)
}

/// A filter under which a change of owner succeeds and does nothing. It is for an image's sandbox
/// that has only root, where `tar` and package managers would otherwise fail.
pub fn ignoring_owners() -> Option<Vec<u8>> {
    #[cfg(target_arch = "x86_64")]
    let calls = [SYS_fchown, SYS_fchownat, SYS_chown, SYS_lchown];
    #[cfg(not(target_arch = "x86_64"))]
    let calls = [SYS_fchown, SYS_fchownat];
    compile(calls.map(|call| (call, Vec::new())).into(), 0)
}

/// A call that a rule matches is not made, and gives this error number.
fn compile(rules: BTreeMap<c_long, Vec<SeccompRule>>, error: c_int) -> Option<Vec<u8>> {
    let (processor, refuse) =
        (std::env::consts::ARCH.try_into().ok()?, SeccompAction::Errno(error as u32));
    let program = BpfProgram::try_from(
        SeccompFilter::new(rules, SeccompAction::Allow, refuse, processor).ok()?,
    )
    .ok()?;
    let bytes = |it: &seccompiler::sock_filter| {
        [&it.code.to_ne_bytes()[..], &[it.jt, it.jf], &it.k.to_ne_bytes()].concat()
    };
    Some(program.iter().flat_map(bytes).collect())
}
