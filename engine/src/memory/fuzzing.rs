//! The values that people type, for [`crate::fuzzing`].

use super::{Device, parse_size};
use crate::fuzzing::Target;

pub(crate) const TARGETS: &[Target] = &[Target { name: "size-or-device", samples, parse }];

fn samples() -> Vec<Vec<u8>> {
    ["4096", "1.5 GiB", "64k", "cpu", "cuda:1"].map(Vec::from).into()
}

fn parse(bytes: &[u8]) -> bool {
    let Ok(text) = std::str::from_utf8(bytes) else { return false };
    let size = parse_size(text).inspect(|&size| assert_eq!(parse_size(&size.to_string()), Ok(size)));
    let device = text.parse::<Device>().inspect(|&device| assert_eq!(device.to_string().parse(), Ok(device)));
    size.is_ok() || device.is_ok()
}
