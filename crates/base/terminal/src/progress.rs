//! Progress on stderr.
//!
//! A terminal gets bars that share the screen. A log gets a line at every tenth of the work, so
//! that a long build is never silent and never floods.

use std::io::IsTerminal;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

/// The size from which a transfer is worth showing.
pub const LARGE_BYTES: u64 = 16 << 20;

pub static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The progress of a task of known size. Dropping it removes its bar.
#[derive(Debug)]
pub struct Progress {
    bar: ProgressBar,
    tenths_logged: u64,
}

impl Progress {
    /// Work that is counted in bytes.
    pub fn bytes(label: impl Into<String>, total: u64) -> Self {
        Self::new(label.into(), total, "{decimal_bytes}/{decimal_total_bytes}")
    }

    /// As [`bytes`](Self::bytes), but unseen if the work is too small to wait for.
    pub fn if_large(label: impl Into<String>, total: u64) -> Self {
        match total < LARGE_BYTES {
            true => Self {
                bar: ProgressBar::hidden(),
                tenths_logged: 0,
            },
            false => Self::bytes(label, total),
        }
    }

    /// Work that is counted in steps.
    pub fn steps(label: impl Into<String>, total: u64) -> Self {
        Self::new(label.into(), total, "{pos}/{len}")
    }

    fn new(label: String, total: u64, count: &str) -> Self {
        let style =
            ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {count} {{elapsed}}"))
                .expect("the template is fixed and valid");
        let bar = SCREEN.add(
            ProgressBar::new(total)
                .with_style(style)
                .with_message(label),
        );
        Self {
            bar,
            tenths_logged: 0,
        }
    }

    /// Records that `done` units are finished in all.
    pub fn set(&mut self, done: u64) {
        self.bar.set_position(done);
        let tenths = tenths(done, self.bar.length().unwrap_or(0));
        if tenths > self.tenths_logged && !std::io::stderr().is_terminal() {
            self.tenths_logged = tenths;
            tracing::info!("{}: {}%", self.bar.message(), tenths * 10);
        }
    }

    /// Records that `more` further units are finished.
    pub fn advance(&mut self, more: u64) {
        self.set(self.bar.position().saturating_add(more));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn tenths(done: u64, total: u64) -> u64 {
    done.min(total)
        .saturating_mul(10)
        .checked_div(total)
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::tenths;

    #[test]
    fn tenths_stay_between_none_and_all() {
        assert_eq!(
            [
                tenths(0, 0),
                tenths(9, 100),
                tenths(50, 100),
                tenths(200, 100)
            ],
            [0, 0, 5, 10]
        );
    }
}
