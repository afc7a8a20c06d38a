// Low-rank adapters, which only some of a step's rows go through.
#pragma once

#include "cpu.h"

namespace tokenloom {

class LoraRunner {
 public:
  // These rows gain their input times `down` times `up`.
  void run(Cpu& cpu, const Matrix& down, const Matrix& up, Rows in, std::span<const int> rows, Rows out);

 private:
  Memory gathered_, narrow_, wide_;
};

}  // namespace tokenloom
