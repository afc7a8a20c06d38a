// The loops, written once. A file in isa/ defines the following in an unnamed namespace, then includes this.
//
//   Vec              kLanes floats, with the operations that isa/portable.cpp spells out
//   Bytes            one line of weights
//   Dot<Bits>        integer dot products of a block
//   kFloatRows, kFloatVecs   the shape of a register tile of float products
//   fetch()          a hint to bring a line towards the core
#pragma once

#include "common.h"
// The rest build on common.h.
#include "attention.h"
#include "logits.h"
#include "matmul.h"
#include "pack.h"
#include "recurrent.h"
#include "rows.h"

namespace tokenloom {
namespace {

constexpr Loops loops_named(const char* name) {
  return {name,     pack,       unpack_row, prepared_bytes, prepare, multiply,   rms_norm,
          activate, add_scaled, scale,      soft_cap,       rope,    store_kv,   attend,
          merge,    convolve,   scan,       highest,        exp_sum, next_above, apply_mask};
}

}  // namespace
}  // namespace tokenloom
