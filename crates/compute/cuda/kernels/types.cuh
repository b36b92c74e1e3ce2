// The types that the instructions take.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;

// Two F16 numbers, the first in the low bits.
using Halves = u32;

// An `mbarrier` in shared memory.
using Barrier = u64;

// How often a bulk copy's source is read. L2 drops first what is read once, so weights leave it to a step's vectors.
enum class Reads : u8 { ONCE, OFTEN };
