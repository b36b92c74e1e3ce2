//! A tiny model with random weights, and an honest device for it.

use std::io::Write;
use std::ops::Range;

use control::Link;
use executor::protocol::{Answer, Command, Span};
use executor::{Client, Error};
use ggml_sys::Type;
use lower::model::{AfterAttention, Heads, Layer, Linear, Norm, OutputLayer, Weight};
use lower::step::{Cache, Sequence, Step, Token};
use lower::{Model, Rotation};
use tempfile::NamedTempFile;
use zerocopy::IntoBytes;

pub const WORDS: u32 = 48;
const WIDTH: u64 = 64;
pub const CACHE: Cache = Cache {
    offset: 0,
    pitch: 2 * WIDTH * 128,
    rows: 128,
};
pub const BUFFER: Span = Span {
    buffer: 0,
    offset: 0,
    len: 4 * 2 * 64 * 128,
};

pub struct Fixture {
    pub file: NamedTempFile,
    pub model: Model,
}

struct Writer(Vec<u8>, fastrand::Rng);

impl Writer {
    fn weight(&mut self, r#type: Type, columns: u64, rows: u64) -> Weight {
        let offset = self.0.len() as u64;
        for _ in 0..columns * rows {
            match r#type {
                Type::F32 => self.0.extend((0.5 + self.1.f32()).as_bytes()),
                _ => self
                    .0
                    .extend(half::f16::from_f32(0.4 * self.1.f32() - 0.2).to_ne_bytes()),
            }
        }
        Weight {
            file: 0,
            offset,
            r#type: r#type as u32,
            columns,
            rows,
        }
    }

    fn norm(&mut self) -> Norm {
        Norm {
            gains: self.weight(Type::F32, WIDTH, 1),
            epsilon: 1e-5,
        }
    }

    fn linear(&mut self, columns: u64, rows: u64) -> Linear {
        Linear {
            weights: self.weight(Type::F16, columns, rows),
            bias: None,
        }
    }

    fn layer(&mut self) -> Layer {
        Layer {
            norm: self.norm(),
            projections: [2 * WIDTH, WIDTH, WIDTH].map(|rows| self.linear(WIDTH, rows)),
            head_norms: Some([self.norm(), self.norm()]),
            scale: 0.125,
            rest: Some(AfterAttention {
                out: self.linear(2 * WIDTH, WIDTH),
                norm: self.norm(),
                gate: self.linear(WIDTH, WIDTH),
                up: Linear {
                    bias: Some(self.norm().gains),
                    ..self.linear(WIDTH, WIDTH)
                },
                down: self.linear(WIDTH, WIDTH),
            }),
        }
    }
}

impl Fixture {
    pub fn new() -> Self {
        let mut writer = Writer(Vec::new(), fastrand::Rng::with_seed(1));
        let rotation = Rotation {
            pairs: 32,
            is_interleaved: true,
            ratio: 0.75,
            stretch: 1.0,
            extrapolation: 0.0,
            ramp: [0.0; 2],
            magnitude: 1.0,
        };
        let model = Model {
            embeddings: writer.weight(Type::F16, WIDTH, WORDS.into()),
            heads: Heads {
                count: 2,
                kv_count: 1,
                width: WIDTH,
                rotation,
                divisors: Some(writer.norm().gains),
            },
            layers: vec![writer.layer(), writer.layer()],
            output: Some(OutputLayer {
                norm: writer.norm(),
                head: writer.linear(WIDTH, WORDS.into()),
            }),
        };
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(&writer.0).unwrap();
        Self { file, model }
    }

    /// A device that has its plan and its buffer, each with the number 0.
    pub fn device(&self, link: Link) -> Device {
        let client = Client::new(link, false, None).unwrap();
        for command in [
            Command::Allocate { size: BUFFER.len },
            Command::Plan(self.model.clone().into()),
        ] {
            assert_eq!(client.ask(&command).unwrap(), Answer::Number(0));
        }
        Device {
            client,
            output_bytes: self.model.output_bytes(),
        }
    }
}

/// A step for these positions of a text, of which the last has an output.
pub fn step(text: u32, positions: Range<u32>) -> Step {
    let token = |position: u32| Token {
        word: (text + (position % WORDS).pow(2)) % WORDS,
        position: position.cast_signed(),
        row: position,
        keys: position + 1,
        has_output: position + 1 == positions.end,
    };
    let (rows, tokens) = (0..positions.end, positions.clone().map(token).collect());
    Step {
        cache: CACHE,
        sequences: vec![Sequence {
            rows: vec![rows],
            tokens,
        }],
    }
}

pub fn command(step: Step) -> Command {
    Command::Step {
        plan: 0,
        buffer: 0,
        step,
    }
}

pub struct Device {
    pub client: Client,
    output_bytes: usize,
}

impl Device {
    /// The bits of a step's first output.
    pub fn run(&self, step: Step) -> Result<Vec<u8>, Error> {
        self.client.ask(&command(step))?;
        Ok(self.data(self.output_bytes))
    }

    pub fn data(&self, len: usize) -> Vec<u8> {
        // SAFETY: the tests read less than the data area, which the executor is not using now.
        unsafe { std::slice::from_raw_parts(self.client.data(), len) }.into()
    }

    /// The outputs of a prompt, and of decoding after it.
    pub fn answer(&self, text: u32, prompt: u32, tokens: u32) -> Vec<Vec<u8>> {
        let decoded = (prompt..prompt + tokens).map(|it| it..it + 1);
        let steps = std::iter::once(0..prompt).chain(decoded);
        steps.map(|it| self.run(step(text, it)).unwrap()).collect()
    }
}
