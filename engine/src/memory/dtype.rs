//! Element types, and the one table of their names.

/// An element type, as DLPack numbers it: any type that DLPack has, or gains, can be named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DType {
    /// A `DLDataTypeCode`.
    pub code: u8,
    /// The width of one element.
    pub bits: u8,
}

macro_rules! dtypes {
    ($($name:ident = $code:literal, $bits:literal;)*) => {
        impl DType {
            $(#[doc = concat!("DLPack code ", $code, ", ", $bits, " bits.")]
            pub const $name: Self = Self { code: $code, bits: $bits };)*
        }
    };
}

dtypes! {
    I8 = 0, 8; I16 = 0, 16; I32 = 0, 32; I64 = 0, 64;
    U8 = 1, 8; U16 = 1, 16; U32 = 1, 32; U64 = 1, 64;
    F16 = 2, 16; F32 = 2, 32; F64 = 2, 64; BF16 = 4, 16;
    BOOL = 6, 8; F8_E4M3FN = 10, 8; F8_E5M2 = 12, 8;
}

/// A type, its [`DType::name`] and its [`DType::short_name`].
type DTypeNames = (DType, Option<&'static str>, Option<&'static str>);

const C32: DType = DType { code: 5, bits: 32 };
const C128: DType = DType { code: 5, bits: 128 };

const NAMES: [DTypeNames; 27] = [
    (DType::F32, Some("float32"), Some("F32")),
    (DType::BF16, Some("bfloat16"), Some("BF16")),
    (DType::F16, Some("float16"), Some("F16")),
    (DType::F64, Some("float64"), Some("F64")),
    (DType::U8, Some("uint8"), Some("U8")),
    (DType::U16, Some("uint16"), Some("U16")),
    (DType::U32, Some("uint32"), Some("U32")),
    (DType::U64, Some("uint64"), Some("U64")),
    (DType::I8, Some("int8"), Some("I8")),
    (DType::I16, Some("int16"), Some("I16")),
    (DType::I32, Some("int32"), Some("I32")),
    (DType::I64, Some("int64"), Some("I64")),
    (DType::BOOL, Some("bool"), Some("BOOL")),
    (C32, Some("complex32"), Some("C32")),
    (DType { code: 5, bits: 64 }, Some("complex64"), Some("C64")),
    (C128, Some("complex128"), Some("C128")),
    (DType { code: 7, bits: 8 }, Some("float8_e3m4"), None),
    (DType { code: 8, bits: 8 }, Some("float8_e4m3"), None),
    (DType { code: 9, bits: 8 }, Some("float8_e4m3b11fnuz"), None),
    (DType::F8_E4M3FN, Some("float8_e4m3fn"), Some("F8_E4M3")),
    (DType { code: 11, bits: 8 }, Some("float8_e4m3fnuz"), Some("F8_E4M3FNUZ")),
    (DType::F8_E5M2, Some("float8_e5m2"), Some("F8_E5M2")),
    (DType { code: 13, bits: 8 }, Some("float8_e5m2fnuz"), Some("F8_E5M2FNUZ")),
    (DType { code: 14, bits: 8 }, Some("float8_e8m0fnu"), Some("F8_E8M0")),
    // numpy's and JAX's types of under a byte take a whole byte for each element, so their names
    // must not stand for these packed ones.
    (DType { code: 15, bits: 6 }, None, Some("F6_E2M3")),
    (DType { code: 16, bits: 6 }, None, Some("F6_E3M2")),
    (DType { code: 17, bits: 4 }, Some("float4_e2m1fn_x2"), Some("F4")),
];

impl DType {
    /// What torch, numpy and JAX call it, such as `bfloat16`. torch counts the elements of
    /// `float4_e2m1fn_x2` in pairs; every shape in this crate counts them singly, as safetensors does.
    pub fn name(self) -> Option<&'static str> {
        self.names()?.1
    }

    /// What a store's manifest calls it, such as `BF16`. That is safetensors' name too, if it
    /// [has one](Self::is_in_safetensors).
    #[doc(hidden)]
    pub fn short_name(self) -> Option<&'static str> {
        self.names()?.2
    }

    /// Whether a safetensors file can hold it.
    #[doc(hidden)]
    pub fn is_in_safetensors(self) -> bool {
        self.short_name().is_some() && ![C32, C128].contains(&self)
    }

    /// The type that has exactly this [`name`](Self::name).
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Option<Self> {
        NAMES.iter().find(|names| names.1 == Some(name)).map(|names| names.0)
    }

    /// The type that has exactly this [`short_name`](Self::short_name).
    #[doc(hidden)]
    pub fn from_short_name(short_name: &str) -> Option<Self> {
        NAMES.iter().find(|names| names.2 == Some(short_name)).map(|names| names.0)
    }

    fn names(self) -> Option<&'static DTypeNames> {
        NAMES.iter().find(|names| names.0 == self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_types_share_a_number_or_a_name() {
        for (dtype, name, short_name) in NAMES {
            assert_eq!((dtype.name(), dtype.short_name()), (name, short_name));
            assert_eq!(name.and_then(DType::from_name), name.and(Some(dtype)));
            assert_eq!(short_name.and_then(DType::from_short_name), short_name.and(Some(dtype)));
        }
    }
}
