//! The vector instructions that our CPU kernels are written for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Vnni,
    Avx512,
    Avx2,
    Neon,
}

impl InstructionSet {
    /// The fastest one that this CPU has.
    pub fn best() -> Option<Self> {
        let all = [Self::Avx512Vnni, Self::Avx512, Self::Avx2, Self::Neon];
        all.into_iter().find(|set| set.is_present())
    }

    /// Whether this CPU has every feature that the set's kernels enable. Their soundness rests on it.
    pub fn is_present(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Self::Avx512.is_present() && has!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq");
                wide && has!("avx512vl") && Self::Avx2.is_present()
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Vnni => "AVX-512 VNNI",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
        }
    }
}
