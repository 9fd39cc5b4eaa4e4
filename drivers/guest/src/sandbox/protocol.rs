//! What errand, a sandbox's monitor and its first process tell each other, over sockets that keep
//! each message whole.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

/// Where a sandbox has the guest. `/dev` is the sandbox's own, whatever else it is shown.
pub const GUEST: &str = "/dev/.errand-guest";
/// Where it has the [`files`](Plan::files) of its plan.
pub const OWN: &str = "/dev/.errand";
/// In a sandbox's directory: the layer that takes its writes.
pub const UPPER: &str = "upper";
/// In a sandbox's directory: where its monitor listens.
pub const SOCKET: &str = "socket";
/// In a sandbox's directory: a file that its monitor keeps locked.
pub const LOCK: &str = "lock";
/// In a sandbox's directory: what [`Plan::about`] says.
pub const ABOUT: &str = "about.json";

const MAX_MESSAGE: usize = 192 << 10;

/// The users and groups that a sandbox has.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ids {
    /// The lines of `uid_map` and of `gid_map`: an id inside, the same outside, and a count.
    pub maps: [Vec<[u32; 3]>; 2],
    /// `newuidmap` and `newgidmap`, if it takes their rights to set the maps.
    pub programs: Option<[PathBuf; 2]>,
}

impl Ids {
    /// Whether there is anybody but root.
    pub fn are_several(&self) -> bool {
        self.maps[0].len() > 1 || self.maps[0].iter().any(|range| range[2] > 1)
    }
}

/// All that it takes to run a sandbox.
#[derive(Deserialize, Serialize)]
pub struct Plan {
    /// Where it keeps its own files.
    pub directory: PathBuf,
    /// The record that describes it to other errands.
    pub about: String,
    /// The directory that holds the layers.
    pub store: PathBuf,
    /// Their names, the highest first.
    pub layers: Vec<String>,
    /// For how many milliseconds it runs on with no session and no process. With `None` it ends with
    /// its session, and its directory is removed.
    pub lifetime: Option<u64>,
    /// A digest of its settings, which a session that joins it must share.
    pub fingerprint: String,
    /// The files through which it enters its cgroups. Their directories go when it ends.
    pub groups: Vec<PathBuf>,
    /// Its filters of system calls.
    pub filters: Vec<Vec<u8>>,
    /// Whether set-user-id programs, such as `sudo`, work.
    pub may_gain_privileges: bool,
    /// The size of its `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// Each file's name in [`OWN`], its content, and whether it also covers its namesake in `/etc`.
    pub files: Vec<(String, String, bool)>,
    /// The variables of its programs, as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The directory in which they start.
    pub cwd: String,
    /// Directories to make for the user, if the image lacks them.
    pub own_directories: Vec<String>,
    /// The image's entrypoint, with errand's command. With no words, it only names the user.
    pub entrypoint: Launch,
}

/// A program to start in a sandbox.
#[derive(Clone, Deserialize, Serialize)]
pub struct Launch {
    /// `NAME` or `UID`, with an optional `:GROUP`.
    pub user: String,
    /// The program and its arguments.
    pub argv: Vec<String>,
}

/// A sandbox may outlive an upgrade of errand, so the first four keep their form and their place.
#[derive(Deserialize, Serialize)]
pub enum Message {
    /// The sandbox runs. This gives the host's id of its first process, and its fingerprint.
    Ready(i32, String),
    /// Ends the sandbox.
    Stop,
    /// Ends the sandbox, unless it has a process or another session. Then the answer is `Busy`.
    Retire,
    /// Another monitor has the directory, or the sandbox is in use.
    Busy,
    /// The sandbox could not start, or has ended, for this reason.
    Failed(String),
    /// The first message to a new monitor.
    Plan(Box<Plan>),
    /// Starts a program on the three descriptors that come with it.
    Run(Launch),
    /// The first process has no child left, after this many `Run`s.
    Idle(u64),
    /// Asks whether the sandbox is in use. The answer is `Busy` or `Idle`.
    Ask,
}

impl Message {
    /// Sends it, with up to three descriptors.
    pub fn send(&self, socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        if bytes.len() > MAX_MESSAGE {
            return Err(io::Error::other("the variables and the entrypoint take over 192 KiB"));
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            extra.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        #[cfg(target_os = "linux")]
        let flags = SendFlags::NOSIGNAL;
        #[cfg(not(target_os = "linux"))]
        let flags = SendFlags::empty();
        sendmsg(socket, &[IoSlice::new(&bytes)], &mut extra, flags)?;
        Ok(())
    }

    /// The next message and its descriptors, or `None` once the other end has closed.
    pub fn receive(socket: impl AsFd) -> io::Result<Option<(Self, Vec<OwnedFd>)>> {
        // Fresh zeroed pages take no memory until they are written.
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        #[cfg(target_os = "linux")]
        let flags = RecvFlags::CMSG_CLOEXEC;
        #[cfg(not(target_os = "linux"))]
        let flags = RecvFlags::empty();
        let length = match recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extra, flags) {
            Err(rustix::io::Errno::CONNRESET) => return Ok(None),
            received => received?.bytes,
        };
        let mut descriptors = Vec::new();
        for message in extra.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        let message = (length > 0).then(|| postcard::from_bytes(&bytes[..length]));
        Ok(message.transpose().map_err(io::Error::other)?.map(|it| (it, descriptors)))
    }
}
