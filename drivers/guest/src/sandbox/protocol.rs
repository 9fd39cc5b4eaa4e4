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

/// The path of the guest in a sandbox. It is in `/dev`, which is always the sandbox's own mount.
pub const GUEST: &str = "/dev/.errand-guest";
/// The directory in a sandbox that holds the [`files`](Plan::files) of its plan.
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
    /// The lines of `uid_map` and of `gid_map`. Each is the first id inside, the first id outside,
    /// and a count.
    pub maps: [Vec<[u32; 3]>; 2],
    /// The paths of `newuidmap` and `newgidmap`, if their privileges are needed to set the maps.
    pub programs: Option<[PathBuf; 2]>,
}

impl Ids {
    /// Whether the sandbox has any user besides root.
    pub fn are_several(&self) -> bool {
        self.maps[0].len() > 1 || self.maps[0].iter().any(|range| range[2] > 1)
    }
}

/// Everything that a monitor needs to run a sandbox.
#[derive(Deserialize, Serialize)]
pub struct Plan {
    /// Where it keeps its own files.
    pub directory: PathBuf,
    /// The record that describes it to other errands.
    pub about: String,
    /// The directory that holds the layers.
    pub store: PathBuf,
    /// The names of the layers, topmost first.
    pub layers: Vec<String>,
    /// How many milliseconds the sandbox keeps running with no session and no process. With `None`
    /// it ends with its session, and its directory is removed.
    pub lifetime: Option<u64>,
    /// A digest of the sandbox's settings. A session that joins it must have the same digest.
    pub fingerprint: String,
    /// The files to write to in order to join its cgroups. Their directories are removed when it
    /// ends.
    pub groups: Vec<PathBuf>,
    /// Its seccomp filters.
    pub filters: Vec<Vec<u8>>,
    /// Whether set-user-id programs, such as `sudo`, work.
    pub may_gain_privileges: bool,
    /// The size of its `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// Each file's name in [`OWN`], its content, and whether it is also mounted over the file of
    /// that name in `/etc`.
    pub files: Vec<(String, String, bool)>,
    /// The variables of its programs, as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The directory in which they start.
    pub cwd: String,
    /// Directories to make for the user, if the image lacks them.
    pub own_directories: Vec<String>,
    /// The image's entrypoint, followed by errand's command. If `argv` is empty, it only names the
    /// user.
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

/// A message between errand, a monitor and a sandbox's first process. A sandbox may outlive an
/// upgrade of errand, so the first four variants must keep their fields and their order.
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
