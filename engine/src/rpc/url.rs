//! Where a server listens, and by which backend.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::memory::parse_size;
use crate::net::HostPort;
use crate::sys::socket::Location;
use crate::sys::socket::MAX_PATH_BYTES;
use crate::sys::verbs::RdmaOptions;

const OPTIONS: &str = "bind, max_req, max_resp, dev, dev_port, gid, tclass and sl";
const NAME_PREFIX: &str = "spinlane-rpc/";

/// What carries a connection's calls. The numbers are those of the handshake, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Backend {
    /// `o1tcp://HOST:PORT`
    Tcp = 1,
    /// `o1rdma://HOST:PORT`
    Rdma = 2,
    /// `o1shm://NAME` or `o1shm:///PATH`
    SharedMemory = 3,
}

impl Backend {
    const ALL: [Self; 3] = [Self::Tcp, Self::Rdma, Self::SharedMemory];

    /// The backend's number, which is never zero.
    pub fn code(self) -> u32 {
        self as u32
    }

    pub(super) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|backend| backend.code() == code)
    }
}

/// Its scheme, such as `o1tcp`.
impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Tcp => "o1tcp",
            Self::Rdma => "o1rdma",
            Self::SharedMemory => "o1shm",
        })
    }
}

/// A checked URL. It is shown without its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Url {
    pub(super) backend: Backend,
    /// A host, or for shared memory a name or a path.
    pub(super) host_or_name: String,
    pub(super) port: u16,
    pub(super) bind: Option<IpAddr>,
    pub(super) request_bytes: Option<usize>,
    pub(super) reply_bytes: Option<usize>,
    pub(super) rdma: RdmaOptions,
}

impl Url {
    /// For TCP and RDMA.
    pub(super) fn host_port(&self) -> HostPort<'_> {
        HostPort { host: &self.host_or_name, port: self.port }
    }

    /// For shared memory.
    pub(super) fn location(&self) -> Location {
        match &self.host_or_name {
            path if path.starts_with('/') => Location::File(path.into()),
            name => Location::Abstract(format!("{NAME_PREFIX}{name}").into()),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        const FORMS: &str = "use o1tcp://HOST:PORT, o1rdma://HOST:PORT or o1shm://NAME";
        if text.contains(char::is_control) {
            return Err("it has a control character".into());
        }
        let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
        let is_named = |backend: &Backend| scheme.eq_ignore_ascii_case(&backend.to_string());
        let backend = Backend::ALL.into_iter().find(is_named).ok_or(FORMS)?;
        let (place, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (place, port) = match backend {
            Backend::SharedMemory => (socket_name(place)?, 0),
            _ => HostPort::parse(place.trim_end_matches('/')).map(|HostPort { host, port }| (host, port))?,
        };
        let rdma = RdmaOptions::default();
        let mut url = Self {
            backend,
            host_or_name: place.into(),
            port,
            bind: None,
            request_bytes: None,
            reply_bytes: None,
            rdma,
        };
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            url.set(&name.trim().to_ascii_lowercase(), value.trim())?;
        }
        Ok(url)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let not = |what: &str| format!("{name} is {value:?}, which is not {what}");
        let size = || parse_size(value).map(Some).map_err(|_| not("a size such as 65536, 1.5M or 16MiB"));
        let up_to = |most: u8| {
            value.parse().ok().filter(|&number| number <= most).ok_or_else(|| not(&format!("a number up to {most}")))
        };
        match name {
            "bind" => self.bind = Some(value.trim_matches(['[', ']']).parse().map_err(|_| not("an IP address"))?),
            "max_req" => self.request_bytes = size()?,
            "max_resp" => self.reply_bytes = size()?,
            "dev" => self.rdma.device = Some(value.into()).filter(|_| !value.is_empty()),
            "dev_port" => self.rdma.port = Some(up_to(u8::MAX)?),
            "gid" if value == "-1" => self.rdma.index = None,
            "gid" => self.rdma.index = Some(up_to(u8::MAX)?),
            "tclass" => self.rdma.traffic_class = up_to(u8::MAX)?,
            "sl" => self.rdma.service_level = up_to(15)?,
            _ => return Err(format!("{name:?} is none of the options {OPTIONS}")),
        }
        Ok(())
    }
}

fn socket_name(place: &str) -> Result<&str, String> {
    let limit = if place.starts_with('/') { MAX_PATH_BYTES } else { MAX_PATH_BYTES - NAME_PREFIX.len() };
    match place.len() {
        0 => Err("it has no name".into()),
        len if len > limit => Err(format!("its name has {len} bytes, and the limit is {limit}")),
        _ => Ok(place),
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.trim()).map_err(|why| Error::invalid(format!("{text:?} is not an rpc URL: {why}")))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.backend {
            backend @ Backend::SharedMemory => write!(out, "{backend}://{}", self.host_or_name),
            backend => write!(out, "{backend}://{}", self.host_port()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_and_option() {
        let url: Url =
            " O1RDMA://192.0.2.1:18620/?bind=192.0.2.2&MAX_REQ=16MiB&max_resp=65536&dev=mlx5_1&gid=3&dev_port=2 "
                .parse()
                .unwrap();
        assert_eq!((url.to_string().as_str(), url.bind), ("o1rdma://192.0.2.1:18620", Some([192, 0, 2, 2].into())));
        assert_eq!((url.request_bytes, url.reply_bytes), (Some(16 << 20), Some(64 << 10)));
        assert_eq!("o1tcp://host:1?max_req=1.5Mi".parse::<Url>().unwrap().request_bytes, Some(3 << 19));
        let gid =
            RdmaOptions { device: Some("mlx5_1".into()), port: Some(2), index: Some(3), ..RdmaOptions::default() };
        assert_eq!(url.rdma, gid);
        let marked = "o1rdma://192.0.2.1:1?tclass=106&SL=3".parse::<Url>().unwrap().rdma;
        assert_eq!((marked.traffic_class, marked.service_level), (106, 3));
        for text in ["o1tcp://[::1]:0", "o1tcp://drafter.example:9", "o1shm://rows", "o1shm:///run/my app/rows"] {
            assert_eq!(format!("{text}?gid=-1&dev=").parse::<Url>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, why) in [
            ("tcp://host:1", "use o1tcp"),
            ("o1tcp://host", "no port"),
            ("o1tcp://host:65536", "up to 65535"),
            ("o1tcp://::1:5", "in brackets"),
            ("o1tcp://:5", "its host"),
            ("o1tcp://host:1?bind=host", "an IP address"),
            ("o1tcp://host:1?max_req=1,5M", "a size"),
            ("o1tcp://host:1?max_req=99999999999G", "a size"),
            ("o1tcp://host:1?maxreq=1", "none of the options"),
            ("o1rdma://host:1?tclass=256", "up to 255"),
            ("o1rdma://host:1?sl=16", "up to 15"),
            ("o1shm://", "no name"),
            ("o1shm://a\x1bb", "control character"),
            (&format!("o1shm://{}", "n".repeat(95)), "the limit is 94"),
        ] {
            assert!(text.parse::<Url>().unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
