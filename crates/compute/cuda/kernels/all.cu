// Every kernel, as one module.

#include "decode/kernel.cuh"
#include "prepare.cuh"
#include "prompt/attend.cuh"
#include "prompt/multiply.cuh"
