// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../cpu.h"

namespace tokenloom {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Values = Array<const float>;
using Mask = Array<const uint32_t>;

template <class... Traits>
auto span_of(const nb::ndarray<Traits...>& array) {
  return std::span(array.data(), array.size());
}
inline int length(size_t size) { return static_cast<int>(size); }

nb::class_<Cpu> bind_matrices(nb::module_& m);
void bind_decoders(nb::module_& m);

}  // namespace tokenloom
