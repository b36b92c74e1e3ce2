//! Whether a guest's GPU runs llama.cpp's fast kernels, and what on the host bears on that.

use engine::tool::Tool;

/// A preference of the user who starts the guest. It holds for all that user's VMs, so we only read it.
const PREFERENCE: [&str; 2] = [
    "com.apple.gpusw.ParavirtualizedGraphics",
    "ForceUnrestrictedDeviceFeatureLevel",
];

const DEFAULTS: Tool = Tool {
    program: "defaults",
    package: "macOS",
    purpose: "read a preference",
};

pub fn is_unrestricted() -> bool {
    let value = DEFAULTS.lines(|defaults| defaults.arg("read").args(PREFERENCE));
    value.is_ok_and(|lines| lines == ["1"])
}

/// The command that sets the preference.
pub fn unrestrict() -> String {
    format!("defaults write {} -bool true", PREFERENCE.join(" "))
}

/// What llama.cpp's log says of a Metal GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum GpuLevel {
    Capped,
    Unlocked,
    /// The hardware's own GPU, and not a guest's.
    Native,
    Unknown,
}

impl GpuLevel {
    /// Reads the level from a log. The family that is logged is only a name. The matrix kernels are
    /// what decides the speed.
    pub fn from_log(log: &str) -> Self {
        let after = |label| log.lines().find_map(|line| Some(line.split_once(label)?.1));
        let has_kernels = after("simdgroup matrix mul.");
        let is_native = after("GPU name:").is_some_and(|name| !name.contains("Paravirtual"));
        match has_kernels.map(|value| value.trim_matches([' ', '=', '\r'])) {
            Some("true" | "false") if is_native => Self::Native,
            Some("true") => Self::Unlocked,
            Some("false") => Self::Capped,
            _ => Self::Unknown,
        }
    }

    pub(super) fn warning(self, is_expected: bool) -> Option<String> {
        match self {
            Self::Capped => Some(format!(
                "THE GUEST'S GPU IS CAPPED, and decodes at about 5% of native speed. {}",
                if is_unrestricted() {
                    "The host's preference is set, so look for `metal shim` in `nearmetal logs`; --driver qemu needs no shim".into()
                } else {
                    format!("Stop the VM, run `{}`, and start it again; `nearmetal doctor` explains that", unrestrict())
                }
            )),
            Self::Unknown if is_expected => Some(
                "the server's log does not say whether the guest's GPU is capped; leave flags that quieten it out, or measure it with `nearmetal bench`".into(),
            ),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_matrix_kernels_decide_and_silence_is_no_verdict() {
        let log = |name: &str, has_kernels: &str| {
            GpuLevel::from_log(&format!(
                "0.01.2 I init: GPU name:   MTL0 ({name})\n\
                 0.01.2 I init: simdgroup reduction   = true\n\
                 0.01.2 I init: simdgroup matrix mul. = {has_kernels}\n"
            ))
        };
        assert_eq!(log("Apple Paravirtual device", "false"), GpuLevel::Capped);
        assert_eq!(log("Apple Paravirtual device", "true"), GpuLevel::Unlocked);
        assert_eq!(log("Apple M4", "true"), GpuLevel::Native);
        assert_eq!(log("Apple Paravirtual device", "tr"), GpuLevel::Unknown);
        assert_eq!(GpuLevel::from_log("loading"), GpuLevel::Unknown);
        assert!(
            GpuLevel::Unknown.warning(true).is_some() && GpuLevel::Unknown.warning(false).is_none()
        );
    }
}
