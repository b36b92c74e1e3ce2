//! Picks the ggml CPU back end that suits a CPU, so that we build one and not all fourteen.

use platform::cpu_flags;

/// The variant that runs on any x86-64. The guest uses it, since the guest computes very little.
pub const BASELINE: &str = "x64";

const HASWELL: &str = "sse4_2 avx f16c fma avx2 bmi2";
const SKYLAKE: &str = "avx512f avx512cd avx512vl avx512dq avx512bw";

/// The variants, best first as ggml ranks them, with the `/proc/cpuinfo` flags that each needs.
const VARIANTS: &[(&str, &[&str])] = &[
    (
        "sapphirerapids",
        &[
            HASWELL,
            SKYLAKE,
            "avx512vbmi avx512_vnni avx512_bf16 amx_int8",
        ],
    ),
    (
        "zen4",
        &[HASWELL, SKYLAKE, "avx512vbmi avx512_vnni avx512_bf16"],
    ),
    ("cooperlake", &[HASWELL, SKYLAKE, "avx512_vnni avx512_bf16"]),
    ("icelake", &[HASWELL, SKYLAKE, "avx512vbmi avx512_vnni"]),
    ("cascadelake", &[HASWELL, SKYLAKE, "avx512_vnni"]),
    ("cannonlake", &[HASWELL, SKYLAKE, "avx512vbmi"]),
    ("skylakex", &[HASWELL, SKYLAKE]),
    ("alderlake", &[HASWELL, "avx_vnni"]),
    ("haswell", &[HASWELL]),
    ("piledriver", &["sse4_2 avx f16c fma"]),
    ("ivybridge", &["sse4_2 avx f16c"]),
    ("sandybridge", &["sse4_2 avx"]),
    ("sse42", &["sse4_2"]),
];

/// This host's best variant. `None` except on x86-64: elsewhere all are built and ggml picks one.
pub fn host() -> Option<&'static str> {
    cfg!(target_arch = "x86_64").then(|| best(&cpu_flags()))
}

pub fn all() -> impl Iterator<Item = &'static str> {
    VARIANTS.iter().map(|&(name, _)| name).chain([BASELINE])
}

fn best(flags: &str) -> &'static str {
    let has = |flag| flags.split_whitespace().any(|present| present == flag);
    let runs = |needs: &[&'static str]| needs.iter().flat_map(|group| group.split(' ')).all(has);
    VARIANTS
        .iter()
        .find(|(_, needs)| runs(needs))
        .map_or(BASELINE, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_instructions_that_the_cpu_has_win() {
        assert_eq!(best("fpu sse2"), BASELINE);
        assert_eq!(best("sse4_2 avx f16c fma avx2"), "piledriver");
        assert_eq!(best(&format!("{HASWELL} avx512f")), "haswell");
        assert_eq!(
            best(&format!(
                "{HASWELL} {SKYLAKE} avx_vnni avx512vbmi avx512_vnni avx512_bf16"
            )),
            "zen4"
        );
    }
}
