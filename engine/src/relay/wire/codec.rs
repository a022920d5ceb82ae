//! Fields as little-endian bytes, for what goes between hosts. Bytes follow their 32-bit length.

use spinlane_ring::parcel::{ParcelId, Placement};
use spinlane_ring::returns::Verdict;

pub(crate) struct Decoder<'a>(pub(crate) &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub(crate) fn take<T: Field<'a>>(&mut self) -> Option<T> {
        T::take(self)
    }
}

pub(crate) trait Field<'a>: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// None if the bytes run out or mean nothing.
    fn take(reader: &mut Decoder<'a>) -> Option<Self>;
}

impl<const N: usize> Field<'_> for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(reader: &mut Decoder<'_>) -> Option<Self> {
        let (bytes, rest) = reader.0.split_first_chunk()?;
        reader.0 = rest;
        Some(*bytes)
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        out.extend_from_slice(self);
    }

    fn take(reader: &mut Decoder<'a>) -> Option<Self> {
        let len = reader.take::<u32>()?;
        reader.0.split_off(..len as usize)
    }
}

/// Makes a type a field by way of another.
macro_rules! field_as {
    ($type:ty as $other:ty, |$value:ident| $put:expr, |$taken:pat_param| $take:expr) => {
        impl Field<'_> for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let $value = *self;
                <$other>::put(&$put, out);
            }

            fn take(reader: &mut Decoder<'_>) -> Option<Self> {
                let $taken: $other = reader.take()?;
                $take
            }
        }
    };
}

field_as!(u8 as [u8; 1], |number| [number], |[number]| Some(number));
field_as!(u16 as [u8; 2], |number| number.to_le_bytes(), |bytes| Some(Self::from_le_bytes(bytes)));
field_as!(u32 as [u8; 4], |number| number.to_le_bytes(), |bytes| Some(Self::from_le_bytes(bytes)));
field_as!(u64 as [u8; 8], |number| number.to_le_bytes(), |bytes| Some(Self::from_le_bytes(bytes)));
field_as!(usize as u64, |number| number as u64, |number| Some(number as Self));
field_as!(bool as u8, |flag| flag.into(), |number| Some(number != 0));
field_as!(ParcelId as (u16, u64, u64), |id| (id.slot, id.generation, id.nonce), |(slot, generation, nonce)| {
    (generation < 1 << 63).then_some(Self { slot, generation, nonce })
});
field_as!(
    Placement as (u8, u64, u64, u8),
    |place| (place.space as u8, place.offset, place.window, place.route as u8),
    |(space, offset, window, route)| Some(Self { space: space.into(), offset, window, route: route.into() })
);
field_as!(Verdict as u8, |verdict| verdict as u8, |number| {
    [Self::Read, Self::Declined, Self::Abandoned, Self::Drained].into_iter().find(|&verdict| verdict as u8 == number)
});

macro_rules! tuple_field {
    ($($name:ident $index:tt),*) => {
        impl<'a, $($name: Field<'a>),*> Field<'a> for ($($name,)*) {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$index.put(out);)*
            }

            fn take(reader: &mut Decoder<'a>) -> Option<Self> {
                Some(($(reader.take::<$name>()?,)*))
            }
        }
    };
}

tuple_field!(A 0, B 1);
tuple_field!(A 0, B 1, C 2);
tuple_field!(A 0, B 1, C 2, D 3);

/// Defines a struct whose fields follow each other.
macro_rules! fields {
    ($(#[$doc:meta])* pub(crate) struct $name:ident $(<$life:lifetime>)? { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) struct $name $(<$life>)? {
            $($(#[$field_doc])* pub(crate) $field: $type,)*
        }

        impl<'a> Field<'a> for $name $(<$life>)? {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(reader: &mut Decoder<'a>) -> Option<Self> {
                Some(Self { $($field: reader.take()?),* })
            }
        }
    };
}
pub(super) use fields;

/// Defines an enum whose values are a byte for the kind, and then its fields.
macro_rules! tagged_enum {
    ($enum:ident: $($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $enum<'a> {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl<'a> $enum<'a> {
            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name { $($field),* } => {
                        out.push($kind);
                        $($field.put(out);)*
                    })*
                }
            }

            pub(crate) fn decode(reader: &mut Decoder<'a>) -> Option<Self> {
                match reader.take::<u8>()? {
                    $($kind => Some(Self::$name { $($field: reader.take()?),* }),)*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use tagged_enum;
