// The loops, written once. A file in isa/ defines the following in an unnamed namespace, then includes this.
//
//   Vec              kLanes floats, with the operations that isa/portable.cpp spells out
//   Bytes            one line of weights
//   Ints, Words      kLanes sums of 32 bits, and kLanes pairs of 16 bits
//   Dot<Bits>        integer dot products of a block
//   kFloatRows, kFloatVecs   the shape of a register tile of floats, or of `Ints`
#pragma once

// Each builds on some of those before it.
// clang-format off
#include "common.h"
#include "kv.h"
#include "attention.h"
#include "logits.h"
#include "blocks.h"
#include "matmul.h"
#include "quantize.h"
#include "quantize_k.h"
#include "pack.h"
#include "prepare.h"
#include "recurrent.h"
#include "rows.h"
// clang-format on

namespace tokenloom {
namespace {

constexpr Loops loops_named(const char* name) {
  return {name,       pack,      unpack_rows,   prepare,    multiply,   rms_norm,
          layer_norm, clamp_row, activate,      add_scaled, scale,      soft_cap,
          rope,       store_kv,  prepare_query, attend,     merge,      finish_attention,
          convolve,   scan,      highest,       exp_sum,    next_above, next_contender,
          apply_mask};
}

}  // namespace
}  // namespace tokenloom
