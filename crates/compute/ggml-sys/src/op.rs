//! `enum ggml_op`.

use std::fmt;

macro_rules! ops {
    ($($variant:ident $name:literal,)*) => {
        /// An operation. Its number is its index in the list.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        pub enum Op { $($variant,)* }

        impl Op {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

ops! {
    None "NONE",
    Dup "DUP",
    Add "ADD",
    AddId "ADD_ID",
    Acc "ACC",
    Sub "SUB",
    Mul "MUL",
    Div "DIV",
    Sqr "SQR",
    Sqrt "SQRT",
    Log "LOG",
    Sin "SIN",
    Cos "COS",
    Sum "SUM",
    SumRows "SUM_ROWS",
    Cumsum "CUMSUM",
    Mean "MEAN",
    Argmax "ARGMAX",
    CountEqual "COUNT_EQUAL",
    Repeat "REPEAT",
    RepeatBack "REPEAT_BACK",
    Concat "CONCAT",
    SiluBack "SILU_BACK",
    Norm "NORM",
    RmsNorm "RMS_NORM",
    RmsNormBack "RMS_NORM_BACK",
    GroupNorm "GROUP_NORM",
    L2Norm "L2_NORM",
    MulMat "MUL_MAT",
    MulMatId "MUL_MAT_ID",
    OutProd "OUT_PROD",
    Scale "SCALE",
    Set "SET",
    Cpy "CPY",
    Cont "CONT",
    Reshape "RESHAPE",
    View "VIEW",
    Permute "PERMUTE",
    Transpose "TRANSPOSE",
    GetRows "GET_ROWS",
    GetRowsBack "GET_ROWS_BACK",
    SetRows "SET_ROWS",
    Diag "DIAG",
    SoftMax "SOFT_MAX",
    SoftMaxBack "SOFT_MAX_BACK",
    Rope "ROPE",
    RopeBack "ROPE_BACK",
    Clamp "CLAMP",
    ConvTranspose1d "CONV_TRANSPOSE_1D",
    Im2col "IM2COL",
    Im2colBack "IM2COL_BACK",
    Im2col3d "IM2COL_3D",
    Col2im1d "COL2IM_1D",
    Conv2d "CONV_2D",
    Conv3d "CONV_3D",
    Conv2dDw "CONV_2D_DW",
    ConvTranspose2d "CONV_TRANSPOSE_2D",
    Pool1d "POOL_1D",
    Pool2d "POOL_2D",
    Pool2dBack "POOL_2D_BACK",
    Upscale "UPSCALE",
    Pad "PAD",
    PadReflect1d "PAD_REFLECT_1D",
    Roll "ROLL",
    Arange "ARANGE",
    TimestepEmbedding "TIMESTEP_EMBEDDING",
    Argsort "ARGSORT",
    TopK "TOP_K",
    LeakyRelu "LEAKY_RELU",
    Tri "TRI",
    Fill "FILL",
    FlashAttnExt "FLASH_ATTN_EXT",
    FlashAttnBack "FLASH_ATTN_BACK",
    SsmConv "SSM_CONV",
    SsmScan "SSM_SCAN",
    WinPart "WIN_PART",
    WinUnpart "WIN_UNPART",
    GetRelPos "GET_REL_POS",
    AddRelPos "ADD_REL_POS",
    RwkvWkv6 "RWKV_WKV6",
    GatedLinearAttn "GATED_LINEAR_ATTN",
    RwkvWkv7 "RWKV_WKV7",
    SolveTri "SOLVE_TRI",
    GatedDeltaNet "GATED_DELTA_NET",
    LightningIndexer "LIGHTNING_INDEXER",
    Dsv4HcComb "DSV4_HC_COMB",
    Dsv4HcPre "DSV4_HC_PRE",
    Dsv4HcPost "DSV4_HC_POST",
    TopKMask "TOP_K_MASK",
    Unary "UNARY",
    MapCustom1 "MAP_CUSTOM1",
    MapCustom2 "MAP_CUSTOM2",
    MapCustom3 "MAP_CUSTOM3",
    Custom "CUSTOM",
    CrossEntropyLoss "CROSS_ENTROPY_LOSS",
    CrossEntropyLossBack "CROSS_ENTROPY_LOSS_BACK",
    OptStepAdamw "OPT_STEP_ADAMW",
    OptStepSgd "OPT_STEP_SGD",
    Glu "GLU",
    Sleep "SLEEP",
    SigmoidBack "SIGMOID_BACK",
}

impl Op {
    pub fn from_raw(raw: u32) -> Option<Self> {
        Self::ALL.get(raw as usize).copied()
    }

    /// Whether the op only describes memory, so that no kernel runs for it.
    pub const fn is_empty(self) -> bool {
        matches!(
            self,
            Self::None | Self::Reshape | Self::View | Self::Permute | Self::Transpose
        )
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
