// Quantized rows as files store them, moved into panels without changing a value.
#pragma once

#include "../loops.h"

namespace tokenloom {

// The bytes of a row as a file stores it, in any format; 0 if the format cannot hold that many inputs.
size_t stored_row_bytes(Format format, int inputs);

// The size of the grid that a Source in this format needs, which is 0 for most.
size_t grid_bytes(Format format);

// The source has the same quantized format as `packed`.
void repack(const Source& source, const Packed& packed, int panel);

}  // namespace tokenloom
