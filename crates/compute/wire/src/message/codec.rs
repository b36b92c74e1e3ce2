//! Encodes commands, and decodes a request into them.

use super::*;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the message ends inside a command")]
    Truncated,
    #[error("{0} is not a command")]
    Unknown(u32),
    #[error("a {name} command cannot be {length} bytes long")]
    Length { name: &'static str, length: usize },
}

/// The fixed part of a command.
pub trait Fixed: IntoBytes + Immutable + Sized {
    const KIND: u32;

    /// Encodes the command, and passes its parts to `write` in order.
    ///
    /// # Panics
    /// If `tail` is 4 GiB or more, which no message holds.
    fn encode(&self, tail: &[u8], mut write: impl FnMut(&[u8])) {
        let length = size_of::<Self>() + tail.len();
        write(
            CommandHeader {
                kind: Self::KIND,
                length: length.try_into().expect("a command is small"),
            }
            .as_bytes(),
        );
        write(self.as_bytes());
        if !tail.is_empty() || !length.is_multiple_of(ALIGN) {
            write(tail);
            write(&[0; ALIGN][..length.next_multiple_of(ALIGN) - length]);
        }
    }

    fn encoded_len(tail: usize) -> usize {
        size_of::<CommandHeader>() + (size_of::<Self>() + tail).next_multiple_of(ALIGN)
    }
}

macro_rules! commands {
    ($($kind:literal $name:ident $([$tail:ty])?,)*) => {
        /// A decoded command. Its size is right, but its contents are not checked yet.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Command<'a> {
            $($name($name $(, &'a [$tail])?),)*
        }

        $(impl Fixed for $name {
            const KIND: u32 = $kind;
        })*

        impl<'a> Command<'a> {
            fn decode(kind: u32, body: &'a [u8]) -> Result<Self, Error> {
                match kind {
                    $($kind => commands!(@decode body, $name $(, $tail)?)
                        .ok_or(Error::Length { name: stringify!($name), length: body.len() }),)*
                    _ => Err(Error::Unknown(kind)),
                }
            }
        }
    };
    (@decode $body:ident, $name:ident) => {
        $name::read_from_bytes($body).ok().map(Self::$name)
    };
    (@decode $body:ident, $name:ident, $tail:ty) => {
        $name::read_from_prefix($body)
            .ok()
            .and_then(|(fixed, tail)| Some(Self::$name(fixed, <[$tail]>::ref_from_bytes(tail).ok()?)))
    };
}

commands! {
    1 Hello,
    2 QueryMemory,
    3 Allocate,
    4 MapFile,
    5 Free,
    6 SetUsage,
    7 Write[u8],
    8 Read,
    9 Fill,
    10 CopyBytes,
    11 Define[Tensor],
    12 Run,
    13 SupportsOp[Tensor],
    14 AllocSize[Tensor],
    15 Optimize[Tensor],
    16 Load,
    17 Sampler,
    18 OpenPrompt,
    19 WritePrompt[u8],
    20 ReadPrompt,
    21 StorePrompt,
    22 LoadPrompt,
    23 CheckPrompt,
    24 ReadLogits[Draw],
}

impl Command<'_> {
    pub fn device(&self) -> Option<u64> {
        match *self {
            Self::QueryMemory(QueryMemory { device })
            | Self::Allocate(Allocate { device, .. })
            | Self::MapFile(MapFile { device, .. })
            | Self::Define(Define { device, .. }, _)
            | Self::SupportsOp(SupportsOp { device }, _)
            | Self::AllocSize(AllocSize { device }, _)
            | Self::Optimize(Optimize { device }, _) => Some(device),
            _ => None,
        }
    }
}

/// A request in the device's own memory, where the guest cannot change it while it is decoded.
#[derive(Debug, Default)]
pub struct Request {
    /// The bytes, aligned as words so that tensors can be read in place.
    words: Vec<u64>,
    length: usize,
}

impl Request {
    /// Room for a request of `length` bytes, which the caller fills.
    pub fn replace(&mut self, length: usize) -> &mut [u8] {
        self.words
            .resize(self.words.len().max(length.div_ceil(ALIGN)), 0);
        self.length = length;
        &mut self.words.as_mut_bytes()[..length]
    }

    /// The commands in order. Nothing follows an error.
    pub fn commands(&self) -> impl Iterator<Item = Result<Command<'_>, Error>> {
        let mut rest = &self.words.as_bytes()[..self.length];
        std::iter::from_fn(move || {
            let bytes = std::mem::take(&mut rest);
            (!bytes.is_empty()).then(|| {
                let (header, bytes) =
                    CommandHeader::read_from_prefix(bytes).map_err(|_| Error::Truncated)?;
                let length = header.length as usize;
                let (body, next) = bytes
                    .split_at_checked(length.next_multiple_of(ALIGN))
                    .ok_or(Error::Truncated)?;
                let command = Command::decode(header.kind, &body[..length])?;
                rest = next;
                Ok(command)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::FromZeros;

    use super::*;

    fn request(bytes: &[u8]) -> Request {
        let mut request = Request::default();
        request.replace(bytes.len()).copy_from_slice(bytes);
        request
    }

    const WRITE: Write = Write {
        to: Address {
            buffer: Handle(3),
            offset: 5,
        },
    };
    const DEFINE: Define = Define { device: 0, slot: 2 };

    fn sample() -> Vec<u8> {
        let mut bytes = Vec::new();
        WRITE.encode(b"odd", |piece| bytes.extend(piece));
        assert_eq!(bytes.len(), Write::encoded_len(3));
        DEFINE.encode(Tensor::new_zeroed().as_bytes(), |piece| bytes.extend(piece));
        Run { slot: 2 }.encode(&[], |piece| bytes.extend(piece));
        bytes
    }

    #[test]
    fn commands_decode_as_they_were_encoded() {
        let request = request(&sample());
        let tensors = [Tensor::new_zeroed()];
        let expected = [
            Command::Write(WRITE, b"odd"),
            Command::Define(DEFINE, &tensors),
            Command::Run(Run { slot: 2 }),
        ];
        assert_eq!(
            request.commands().collect::<Result<Vec<_>, _>>().unwrap(),
            expected
        );
    }

    #[test]
    fn malformed_commands_are_named() {
        let error = |kind, length| {
            let request = request(&[CommandHeader { kind, length }.as_bytes(), &[0; 24]].concat());
            request.commands().next().unwrap().unwrap_err()
        };
        assert_eq!(error(99, 8), Error::Unknown(99));
        assert_eq!(error(Run::KIND, u32::MAX), Error::Truncated);
        assert_eq!(
            error(Run::KIND, 16),
            Error::Length {
                name: "Run",
                length: 16
            }
        );
        assert_eq!(
            error(Define::KIND, 24),
            Error::Length {
                name: "Define",
                length: 24
            }
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn decoding_a_damaged_request_ends_at_the_first_error(at in 0..256usize, byte: u8, cut in 0..300usize) {
            let mut bytes = sample();
            bytes[at] = byte;
            bytes.truncate(cut);
            let request = request(&bytes);
            let results: Vec<_> = request.commands().collect();
            prop_assert!(results.len() <= bytes.len().div_ceil(size_of::<CommandHeader>()));
            prop_assert!(results.iter().rev().skip(1).all(Result::is_ok));
        }
    }
}
