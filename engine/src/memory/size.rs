//! Sizes in bytes, as people type them.

use crate::error::{Error, Result};

/// No size needs more, and `parse_size` overflows while it rounds a longer number.
const MAX_DIGITS: usize = 20;

/// Reads a size such as `64`, `4k`, `64 MB`, `1.5g` or `2Gi`, in any case. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<usize> {
    let not_a_size = || Error::invalid(format!("{text:?} is not a size; write one such as 64, 4k, 1.5g or 64MiB"));
    let too_large = || Error::invalid(format!("the size {text:?} is too large, or has too many digits"));
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.trim_end_matches(char::is_alphabetic).len());
    let number = number.strip_prefix('+').unwrap_or(number).trim_end();
    // The crate would read `1 5g` as 15 GiB, `4ib` as 4 bytes and `1.500` as 2.
    let has_fraction_of_a_byte = matches!(unit, "" | "b") && number.contains('.');
    let is_plain = number.chars().all(|character| character.is_ascii_digit() || character == '.');
    if !is_plain || unit.starts_with('i') || has_fraction_of_a_byte {
        return Err(not_a_size());
    }
    if number.trim_start_matches('0').matches(char::is_numeric).count() > MAX_DIGITS {
        return Err(too_large());
    }
    match parse_size::Config::new().with_binary().parse_size([number, unit].concat()) {
        Ok(bytes) => Ok(bytes as usize),
        Err(parse_size::Error::PosOverflow) => Err(too_large()),
        Err(_) => Err(not_a_size()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_a_power_of_1024_however_it_is_spelled() {
        for (letter, shift) in [("k", 10), ("m", 20), ("g", 30), ("t", 40)] {
            for ending in ["", "b", "i", "ib"] {
                for (number, halves) in [("3", 6), ("+003", 6), ("3 ", 6), ("3\t", 6), ("1.5", 3), ("0.5 ", 1)] {
                    let text = format!(" {number}{letter}{ending} ");
                    assert_eq!(parse_size(&text), Ok(halves << (shift - 1)), "{text}");
                    assert_eq!(parse_size(&text.to_uppercase()), Ok(halves << (shift - 1)), "{text}");
                }
            }
        }
    }

    #[test]
    fn a_count_of_bytes_is_exact() {
        for (text, bytes) in [("0", 0), ("64 B", 64), ("1000000", 1_000_000)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        assert_eq!(parse_size(&usize::MAX.to_string()), Ok(usize::MAX));
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in ["", "k", "-1", "1,5G", "1 5g", "1_5g", "1e9", "1.500", "80%", "4x", "4ib", "4kk", "1g5", "４"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("is not a size"), "{text}");
        }
        for text in ["18446744073709551616", "184467440737095516159", "99999999999T"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("too large"), "{text}");
        }
    }
}
