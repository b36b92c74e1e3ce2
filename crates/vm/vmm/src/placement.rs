//! Which of a model's layers go on the GPU, and which stay on the host's CPU.

use std::fmt;

use control::Kernels;
use home::Settings;
use plan::GpuSplit;
use wire::boot::DEVICE_PREFIX;

use crate::Error;
use crate::gpu::{Gpu, Hardware};
use crate::launch::Launch;

#[derive(Debug)]
pub struct Placement {
    hardware: Hardware,
    split: GpuSplit,
}

impl Placement {
    pub fn choose(launch: &Launch<'_>) -> Result<Self, Error> {
        let hardware = launch.hardware()?;
        let free = hardware.gpu().map_or(0, |gpu| gpu.info.free_bytes);
        let split = GpuSplit::new(launch.profile, &launch.setup(), free);
        let placement = Self { hardware, split };
        launch.report(&placement);
        Ok(placement)
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.hardware.gpu()
    }

    /// The layers that do not fit on the GPU, if there is one.
    pub fn layers_on_cpu(&self) -> Option<usize> {
        self.gpu().map(|_| self.split.on_cpu)
    }

    /// Whether the host's CPU multiplies by any of the weights.
    pub fn uses_cpu(&self) -> bool {
        self.gpu().is_none() || self.split.on_cpu > 0
    }

    /// The kernels that multiply. A GPU has only the engine's.
    pub fn kernels(&self, settings: &Settings) -> Kernels {
        if self.uses_cpu() {
            settings.cpu_kernels()
        } else {
            Kernels::Engine
        }
    }

    /// Says in the VM's log how to move to our kernels, if a pin or a snapshot keeps it from them.
    pub fn explain(&self, launch: &Launch<'_>, running: Kernels) {
        let target = launch.target;
        let command = match (&target.record, launch.settings.kernels) {
            _ if !self.uses_cpu() || running == Kernels::Auto.resolved() => return,
            (Some(_), _) => format!("vm set {} --kernels auto", target.name()),
            (None, Kernels::Auto) => format!("stop {}", target.name()),
            (None, Kernels::Engine) => return,
        };
        launch.group.log.note(format_args!(
            "It keeps the engine's kernels, and so its text. To move to ours, which are faster, run `nearmetal {command}`"
        ));
    }

    /// llama-server's flags. llama.cpp may leave a device unused unless it is named, and always keeps
    /// the input layer on its own CPU, unless that is overridden.
    pub fn arguments(&self) -> String {
        let (first, second) = (format!("{DEVICE_PREFIX}0"), format!("{DEVICE_PREFIX}1"));
        let devices = match (self.gpu(), self.split.on_cpu) {
            (None, _) => first.clone(),
            // The host's CPU is there for the ops that the GPU lacks.
            (Some(_), 0) => format!("{first},{second} --tensor-split 1,0"),
            (Some(_), on_cpu) => {
                let on_gpu = self.split.layers - on_cpu;
                format!("{second},{first} --tensor-split {on_cpu},{on_gpu}")
            }
        };
        let input = self.input_override();
        format!("--device {devices} --gpu-layers all --override-tensor {input}")
    }

    /// The flags that place a draft model as the model is placed. It gets the same devices by itself.
    pub fn draft_arguments(&self) -> String {
        let input = self.input_override();
        format!("--gpu-layers-draft all --override-tensor-draft {input}")
    }

    fn input_override(&self) -> String {
        let device = u8::from(!self.split.whole && self.gpu().is_some());
        format!("embd|token_types={DEVICE_PREFIX}{device}")
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.hardware)?;
        if self.gpu().is_some() && self.split.on_cpu > 0 {
            let (on_cpu, layers) = (self.split.on_cpu, self.split.layers);
            write!(
                f,
                ", but for {on_cpu} of {layers} layers that do not fit and stay on the host's CPU"
            )?;
        }
        Ok(())
    }
}
