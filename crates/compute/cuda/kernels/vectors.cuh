// How blocks of one launch hand each other vectors of floats, with no barrier across the grid.
//
// Before the launch the host fills the vectors with `UNWRITTEN`. Each word is then written once, by a relaxed
// store of any other value, and a reader repeats a relaxed load until it sees another value. PTX guarantees
// that such a load returns either the old word or the new one. Nothing else is inferred from it: every word
// is its own flag, and no memory is used twice in a launch.
#pragma once

#include "warp.cuh"

// One of the NaNs.
constexpr u32 UNWRITTEN = 0xffffffff;

DEVICE void publish(float* at, float value, bool is_wanted = true) {
    store_relaxed(at, least(bits_of(value), UNWRITTEN - 1), is_wanted);
}

// One try at reading some words.
struct Poll {
    u32 highest = 0;

    DEVICE float operator()(const float* at, bool is_wanted = true) { return note(load_relaxed(at, is_wanted)); }

    DEVICE void four(float* to, const float* at, bool is_wanted) {
        load_four_relaxed(to, at, is_wanted);
        UNROLL for (u32 i = 0; i < 4; i++) note(to[i]);
    }

  private:
    DEVICE float note(float x) {
        highest = greatest(highest, bits_of(x));
        return x;
    }
};

// Repeats `read` until every lane has found all its words written.
template <u32 NAP_NANOSECONDS, class F>
DEVICE void receive(F read) {
    wait_until<NAP_NANOSECONDS>([&] {
        Poll poll;
        read(poll);
        return !warp_any(poll.highest == UNWRITTEN);
    });
}
