/// A GPU API that ggml has a back end for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum GpuApi {
    #[strum(serialize = "CUDA")]
    Cuda,
    Metal,
}
