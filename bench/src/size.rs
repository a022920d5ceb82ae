//! Sizes in bytes, as people write them.

use anyhow::Result;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Reads a size such as `64`, `4k`, `64 MB`, `1.5g` or `2Gi`, in any case. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<usize> {
    Ok(spinlane::bindings::parse_size(text)?)
}

/// Writes a size in the largest unit that divides it, so that it reads back exactly.
pub fn format_size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{} {}", bytes >> (10 * power), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings() {
        for (text, bytes) in [("0", 0), ("64", 64), ("64b", 64), ("4k", 4096), (" 4 KB ", 4096), ("1g", 1 << 30)] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["64M", "64m", "64MB", "64MiB", "64 mib"] {
            assert_eq!(parse_size(text).unwrap(), 64 << 20, "{text}");
        }
    }

    #[test]
    fn writes_what_it_reads() {
        for text in ["0 B", "64 B", "1025 B", "4 KiB", "1536 KiB", "16 MiB", "2048 TiB"] {
            assert_eq!(format_size(parse_size(text).unwrap()), text);
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for text in ["", "k", "-1", "1,5M", "4x", "4ib", "4kk", "４"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("is not a size"), "{text}");
        }
        for text in ["99999999999999999999", "99999999999T"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("too large"), "{text}");
        }
    }
}
