//! Medians, and the interval of a ratio.
//!
//! Intervals are Student's, on logarithms. A bootstrap or a normal quantile would cover far less
//! than 95% with the handful of samples that anyone waits for.

use std::iter::zip;

use serde::Serialize;

/// The widest useful margin. An interval that reaches further from its share cannot tell near-native from not.
const NOISY: f64 = 0.05;

/// One speed on both sides. Without a native side, the fields that compare are `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub native_tok_s: Option<f64>,
    pub vm_tok_s: f64,
    /// The VM's median over native's.
    pub share: Option<f64>,
    /// The share's 95% interval.
    pub share_ci95: Option<[f64; 2]>,
    /// One minus the share, so it is negative for a faster VM.
    pub tax: Option<f64>,
    /// The VM's time for a token, less native's.
    pub tax_ms_per_token: Option<f64>,
}

impl Comparison {
    /// Compares paired samples. Sample `i` of one side was taken next to sample `i` of the other, so
    /// drift cancels.
    pub(crate) fn paired(native: &[f64], vm: &[f64]) -> Option<Self> {
        let ratios: Vec<_> = zip(vm, native).map(|(vm, native)| vm / native).collect();
        let interval = LogMean::of(&ratios).map(LogMean::interval);
        Self::new(native, vm, interval)
    }

    /// Compares sides that were measured apart, with Welch's interval.
    pub(crate) fn unpaired(native: &[f64], vm: &[f64]) -> Option<Self> {
        let means = LogMean::of(vm).zip(LogMean::of(native));
        let interval = means.map(|(vm, native)| vm.minus(native).interval());
        Self::new(native, vm, interval)
    }

    fn new(native: &[f64], vm: &[f64], interval: Option<[f64; 2]>) -> Option<Self> {
        let (native, vm) = (median(native.iter().copied()), median(vm.iter().copied())?);
        let share = native.map(|native| vm / native);
        Some(Self {
            native_tok_s: native,
            vm_tok_s: vm,
            share,
            // A ratio of medians may lie outside an interval of means. Widening only adds coverage.
            share_ci95: interval
                .zip(share)
                .map(|([low, high], share)| [low.min(share), high.max(share)]),
            tax: share.map(|share| 1.0 - share),
            tax_ms_per_token: native.map(|native| 1000.0 / vm - 1000.0 / native),
        })
    }

    pub(crate) fn is_noisy(&self) -> bool {
        self.share
            .zip(self.share_ci95)
            .is_some_and(|(share, [low, high])| (high - low) / 2.0 > NOISY * share.max(1.0))
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let below = values.get(values.len().checked_sub(1)? / 2)?;
    Some(below.midpoint(values[values.len() / 2]))
}

/// The mean of some logarithms, and how well it is known.
#[derive(Clone, Copy)]
struct LogMean {
    mean: f64,
    variance_of_mean: f64,
    freedom: f64,
}

impl LogMean {
    fn of(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        let logs = || values.iter().map(|value| value.ln());
        let mean = logs().sum::<f64>() / count;
        let squares: f64 = logs().map(|log| (log - mean).powi(2)).sum();
        (values.len() > 1).then(|| Self {
            mean,
            variance_of_mean: squares / (count - 1.0) / count,
            freedom: count - 1.0,
        })
    }

    fn minus(self, other: Self) -> Self {
        let variance_of_mean = self.variance_of_mean + other.variance_of_mean;
        let part = |side: Self| side.variance_of_mean.powi(2) / side.freedom;
        Self {
            mean: self.mean - other.mean,
            variance_of_mean,
            // `max` also drops the NaN of two sides with no spread.
            freedom: (variance_of_mean.powi(2) / (part(self) + part(other))).max(1.0),
        }
    }

    fn interval(self) -> [f64; 2] {
        let reach = student_975(self.freedom) * self.variance_of_mean.sqrt();
        [(self.mean - reach).exp(), (self.mean + reach).exp()]
    }
}

/// The 97.5% quantile of Student's t. Between two rows, the larger quantile is used.
fn student_975(freedom: f64) -> f64 {
    #[rustfmt::skip]
    const ROWS: [(f64, f64); 20] = [
        (1.0, 12.707), (2.0, 4.303), (3.0, 3.183), (4.0, 2.777), (5.0, 2.571),
        (6.0, 2.447), (7.0, 2.365), (8.0, 2.307), (9.0, 2.263), (10.0, 2.229),
        (11.0, 2.201), (13.0, 2.161), (15.0, 2.132), (17.0, 2.110), (19.0, 2.094),
        (23.0, 2.069), (29.0, 2.046), (39.0, 2.023), (59.0, 2.001), (119.0, 1.981),
    ];
    let row = ROWS.iter().rfind(|&&(least, _)| least <= freedom);
    row.unwrap_or(&ROWS[0]).1
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    #[test]
    fn medians_of_odd_even_and_no_samples() {
        assert_eq!(median([9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([9.0, 1.0, 2.0, 3.0]), Some(2.5));
        assert_eq!(median([]), None);
    }

    #[test]
    fn pairing_cancels_drift() {
        let (native, vm) = ([100.0, 50.0, 20.0], [80.0, 40.0, 16.0]);
        let paired = Comparison::paired(&native, &vm).unwrap();
        let [low, high] = paired.share_ci95.unwrap();
        assert!((low - 0.8).abs() < 1e-9 && (high - 0.8).abs() < 1e-9);
        assert_eq!(paired.tax_ms_per_token, Some(5.0));
        assert!(!paired.is_noisy());
        assert!(Comparison::unpaired(&native, &vm).unwrap().is_noisy());
    }

    #[test]
    fn what_cannot_be_known_is_left_out() {
        let alone = Comparison::paired(&[], &[3.0, 5.0]).unwrap();
        assert_eq!(
            (alone.vm_tok_s, alone.share, alone.share_ci95),
            (4.0, None, None)
        );
        let once = Comparison::unpaired(&[4.0], &[2.0]).unwrap();
        assert_eq!((once.share, once.share_ci95), (Some(0.5), None));
        assert!(Comparison::paired(&[], &[]).is_none());
    }

    #[test]
    fn intervals_hold_the_truth_95_times_in_100() {
        const TRIALS: usize = 10_000;
        let mut state = 1_u64;
        let mut uniform = move || {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            ((state >> 11) as f64 + 0.5) / (1_u64 << 53) as f64
        };
        let mut normal = move || (-2.0 * uniform().ln()).sqrt() * (TAU * uniform()).cos();
        let mut samples = |count, speed: f64, spread: f64| -> Vec<f64> {
            (0..count)
                .map(|_| speed * (spread * normal()).exp())
                .collect()
        };
        for method in [Comparison::paired, Comparison::unpaired] {
            for count in [2, 3, 6, 20] {
                let holds = |_: &usize| {
                    let result = method(&samples(count, 20.0, 0.05), &samples(count, 18.0, 0.1));
                    let [low, high] = result.unwrap().share_ci95.unwrap();
                    (low..=high).contains(&0.9)
                };
                let coverage = (0..TRIALS).filter(holds).count() as f64 / TRIALS as f64;
                assert!((0.944..0.995).contains(&coverage), "{count}: {coverage}");
            }
        }
    }
}
