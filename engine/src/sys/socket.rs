//! Non-blocking Unix sockets that carry packets or a stream, and descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, test_kill_process};
use spinlane_ring::fork::{Fd, Lineage, NoFork};

/// The longest path, or abstract name, of a Unix socket.
pub(crate) const MAX_PATH_BYTES: usize = 107;

/// The most descriptors that ride on one packet.
const MAX_FDS: usize = 8;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// Where a socket listens.
pub(crate) enum Location {
    /// In the abstract namespace, which leaves nothing behind.
    Abstract(Vec<u8>),
    File(PathBuf),
}

impl Location {
    fn address(&self) -> Result<SocketAddrUnix> {
        match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name),
            Self::File(path) => SocketAddrUnix::new(path),
        }
    }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn new_socket(kind: SocketType) -> Result<Fd> {
    Fd::create(|| rustix::net::socket_with(AddressFamily::UNIX, kind, FLAGS, None))
}

pub(crate) fn is_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
}

/// A listening socket. It removes its file, if it has one.
pub(crate) struct UnixListener {
    fd: Fd,
    file: Option<(PathBuf, u64)>,
    lineage: Lineage,
}

impl UnixListener {
    /// Listens, replacing a socket file that nobody listens on. `open_to_all` lets other users
    /// reach a file, to be admitted or refused by their credentials.
    pub(crate) fn bind(location: &Location, open_to_all: bool) -> std::io::Result<Self> {
        Self::bind_as(SocketType::SEQPACKET, location, open_to_all)
    }

    pub(crate) fn bind_as(kind: SocketType, location: &Location, open_to_all: bool) -> std::io::Result<Self> {
        let mut listener = Self { fd: new_socket(kind)?, file: None, lineage: Lineage::current() };
        // Two starters must not both find the file stale and remove each other's.
        let _directory_lock = match location {
            Location::File(path) => {
                let lock = lock_directory_of(path);
                if is_socket(path) && matches!(Socket::connect_as(kind, location), Err(Errno::CONNREFUSED)) {
                    std::fs::remove_file(path)?;
                }
                lock
            }
            Location::Abstract(_) => None,
        };
        rustix::net::bind(&listener.fd, &location.address()?)?;
        if let Location::File(path) = location {
            listener.file = Some((path.clone(), path.symlink_metadata()?.ino()));
            std::fs::set_permissions(path, PermissionsExt::from_mode(if open_to_all { 0o666 } else { 0o600 }))?;
        }
        rustix::net::listen(&listener.fd, 4096)?;
        Ok(listener)
    }

    /// Leaves the file behind when the listener closes, as a killed process does.
    pub(crate) fn keep_file(&mut self) {
        self.file = None;
    }

    pub(crate) fn accept(&self) -> Result<Socket> {
        Fd::create(|| rustix::net::accept_with(&self.fd, FLAGS)).map(Socket)
    }
}

/// Gives up after a second, since someone else may lock the directory for purposes of their own.
fn lock_directory_of(path: &Path) -> Option<Fd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = Fd::from(rustix::fs::open(path.parent()?, flags, Mode::empty()).ok()?);
    for _ in 0..1000 {
        match rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => std::thread::sleep(std::time::Duration::from_millis(1)),
            locked => return locked.ok().map(|()| directory),
        }
    }
    None
}

impl AsFd for UnixListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for UnixListener {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && !self.lineage.is_inherited()
            && path.symlink_metadata().is_ok_and(|file| file.ino() == *inode)
        {
            // A file left behind is replaced by the next listener.
            let _ = std::fs::remove_file(path);
        }
    }
}

/// A connected socket.
pub(crate) struct Socket(Fd);

impl Socket {
    pub(crate) fn connect(location: &Location) -> Result<Self> {
        Self::connect_as(SocketType::SEQPACKET, location)
    }

    pub(crate) fn connect_as(kind: SocketType, location: &Location) -> Result<Self> {
        let fd = new_socket(kind)?;
        rustix::net::connect(&fd, &location.address()?)?;
        Ok(Self(fd))
    }

    /// The peer's effective user, as our user namespace names it. `net::check_peer_user` judges it.
    pub(crate) fn peer_user(&self) -> Result<u32> {
        self.peer_credentials().map(|credentials| credentials.uid)
    }

    /// Through libc, because a peer in another PID namespace has the id 0, which rustix's type cannot hold.
    fn peer_credentials(&self) -> Result<libc::ucred> {
        // SAFETY: the option's value is a `ucred`.
        unsafe { self.option(libc::SO_PEERCRED, libc::ucred { pid: 0, uid: u32::MAX, gid: 0 }) }
    }

    /// None if the peer is in a PID namespace that we cannot see into.
    pub(crate) fn peer_process(&self) -> Option<Pid> {
        Pid::from_raw(self.peer_credentials().ok()?.pid)
    }

    /// It works across PID namespaces, from Linux 6.5 on.
    pub(crate) fn peer_pidfd(&self) -> Result<Fd> {
        // SAFETY: the option's value is a new descriptor, which is ours.
        Fd::create(|| unsafe { self.option(libc::SO_PEERPIDFD, -1).map(|raw| OwnedFd::from_raw_fd(raw)) })
    }

    /// Succeeds if we would be allowed to send the peer a signal. None is sent.
    pub(crate) fn test_signal_peer(&self) -> Result<()> {
        match self.peer_pidfd() {
            Ok(pidfd) => {
                let no_info = std::ptr::null::<libc::siginfo_t>();
                // SAFETY: the call reads no memory, and the signal 0 is only a test.
                let status = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), 0, no_info, 0) };
                if status == 0 { Ok(()) } else { Err(last_errno()) }
            }
            // Before Linux 6.5 there is only the process's id, which another may get once the peer has gone.
            Err(Errno::NOPROTOOPT) => test_kill_process(self.peer_process().ok_or(Errno::SRCH)?),
            Err(cause) => Err(cause),
        }
    }

    /// # Safety
    /// The socket option `name` has a value of type `T`.
    unsafe fn option<T>(&self, name: libc::c_int, mut value: T) -> Result<T> {
        let (fd, mut len) = (self.0.as_raw_fd(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes to `value`.
        let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len) };
        if status == 0 { Ok(value) } else { Err(last_errno()) }
    }

    pub(crate) fn send(&self, packet: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.send_some(packet, fds).map(drop)
    }

    /// Returns how many bytes went, since a stream may take only some.
    pub(crate) fn send_some(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::MSGSIZE);
        }
        rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SEND_FLAGS)
    }

    /// Receives one packet, cut to the buffer. A length of 0 means that the peer has closed.
    pub(crate) fn receive(&self, buffer: &mut [u8]) -> Result<(usize, Vec<Fd>)> {
        let (len, fds) = self.receive_parts(buffer)?;
        Ok((len, fds?))
    }

    /// The same for a connection that can go on when this process had no room for a packet's descriptors.
    /// That is the inner error.
    pub(crate) fn receive_parts(&self, buffer: &mut [u8]) -> Result<(usize, Result<Vec<Fd>>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut fds = Vec::new();
        let mut no_fork = NoFork::enter();
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights.map(|fd| no_fork.adopt(fd)));
            }
        }
        drop(no_fork);
        // The kernel drops the descriptors that the buffer, or else this process, has no room for.
        match received.flags.contains(ReturnFlags::CTRUNC) {
            true if fds.len() >= MAX_FDS => Err(Errno::BADMSG),
            true => Ok((received.bytes, Err(Errno::MFILE))),
            false => Ok((received.bytes, Ok(fds))),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One end of a socket pair, which makes the other end readable. Unlike a shared eventfd, it
/// gives the peer no way to make us block.
pub(crate) struct WakeSocket(pub(crate) Fd);

impl WakeSocket {
    pub(crate) fn pair() -> Result<(Self, Self)> {
        let mut no_fork = NoFork::enter();
        let (near, far) = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok((Self(no_fork.adopt(near)), Self(no_fork.adopt(far))))
    }

    #[cold]
    pub(crate) fn ring(&self) {
        // A full socket is ringing already, and a closed one has nobody to wake.
        let _ = rustix::net::send(&self.0, &[1], SEND_FLAGS);
    }

    /// Whether the other end has been closed, as it is when its process dies.
    pub(crate) fn has_hung_up(&self) -> bool {
        let mut polled = [PollFd::new(&self.0, PollFlags::empty())];
        rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents().contains(PollFlags::HUP)
    }

    /// Silences the bell. False means that it is broken and would ring for ever.
    pub(crate) fn clear(&self) -> bool {
        matches!(rustix::net::recv(&self.0, &mut [0; 256], RecvFlags::DONTWAIT), Ok((1.., _)) | Err(Errno::AGAIN))
    }
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
