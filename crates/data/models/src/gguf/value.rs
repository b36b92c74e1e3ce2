//! Metadata values, and how they are laid out in the file.

use serde::Serialize;

use super::ErrorKind;
use super::read::Reader;

const ARRAY_ID: u32 = 9;

/// A type that a metadata value or an array's element can have.
pub(super) trait Element: Sized {
    fn decode(reader: &mut Reader) -> Result<Self, ErrorKind>;

    fn encode(&self, out: &mut Vec<u8>);

    /// Refuses an array of `count` elements that could not fit, before any is read.
    fn check_count(reader: &mut Reader, count: u64) -> Result<(), ErrorKind> {
        reader.expect(count.saturating_mul(size_of::<Self>() as u64))
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Element for $number {
            fn decode(reader: &mut Reader) -> Result<Self, ErrorKind> {
                reader.bytes().map(Self::from_le_bytes)
            }

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Element for bool {
    fn decode(reader: &mut Reader) -> Result<Self, ErrorKind> {
        Ok(u8::decode(reader)? != 0)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Element for String {
    fn decode(reader: &mut Reader) -> Result<Self, ErrorKind> {
        let length = u64::decode(reader)?;
        reader.text(length)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.as_bytes());
    }

    fn check_count(reader: &mut Reader, count: u64) -> Result<(), ErrorKind> {
        reader.expect_strings(count)
    }
}

fn decode_array<T: Element>(reader: &mut Reader) -> Result<Vec<T>, ErrorKind> {
    let count = u64::decode(reader)?;
    T::check_count(reader, count)?;
    (0..count).map(|_| T::decode(reader)).collect()
}

fn encode_array<T: Element>(id: u32, elements: &[T], out: &mut Vec<u8>) {
    ARRAY_ID.encode(out);
    id.encode(out);
    (elements.len() as u64).encode(out);
    elements.iter().for_each(|element| element.encode(out));
}

macro_rules! values {
    ($($id:literal => $variant:ident($element:ty),)*) => {
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(tag = "type", content = "value", rename_all = "lowercase")]
        pub enum Value {
            $($variant($element),)*
            Array(Array),
        }

        /// An array of one type. The engine refuses arrays of arrays, and so do we.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(tag = "type", content = "value", rename_all = "lowercase")]
        pub enum Array {
            $($variant(Vec<$element>),)*
        }

        impl Value {
            /// Reads a type and a value of it. `None` means that the type is unknown.
            pub(super) fn decode(reader: &mut Reader) -> Result<Option<Self>, ErrorKind> {
                Ok(Some(match u32::decode(reader)? {
                    $($id => Self::$variant(Element::decode(reader)?),)*
                    ARRAY_ID => Self::Array(match u32::decode(reader)? {
                        $($id => Array::$variant(decode_array(reader)?),)*
                        _ => return Ok(None),
                    }),
                    _ => return Ok(None),
                }))
            }

            pub(super) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => {
                        u32::encode(&$id, out);
                        value.encode(out);
                    })*
                    $(Self::Array(Array::$variant(values)) => encode_array($id, values, out),)*
                }
            }
        }

        $(
            impl From<$element> for Value {
                fn from(value: $element) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$element>> for Value {
                fn from(values: Vec<$element>) -> Self {
                    Self::Array(Array::$variant(values))
                }
            }
        )*
    };
}

values! {
    0 => U8(u8),
    1 => I8(i8),
    2 => U16(u16),
    3 => I16(i16),
    4 => U32(u32),
    5 => I32(i32),
    6 => F32(f32),
    7 => Bool(bool),
    8 => String(String),
    10 => U64(u64),
    11 => I64(i64),
    12 => F64(f64),
}

impl Value {
    /// The value of an integer of any width, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::U64(value) => Some(value),
            Self::I8(value) => value.try_into().ok(),
            Self::I16(value) => value.try_into().ok(),
            Self::I32(value) => value.try_into().ok(),
            Self::I64(value) => value.try_into().ok(),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}
