// Zeroed, page-aligned memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenloom {

class Memory {
 public:
  // Memory of at least this size is aligned to it, and the system is asked to map it in pieces that large.
  static constexpr size_t kHugePage = size_t{2} << 20;

  Memory() = default;
  explicit Memory(size_t bytes);  // throws std::bad_alloc
  Memory(Memory&& other) noexcept;
  Memory& operator=(Memory&& other) noexcept;
  ~Memory();

  size_t size() const { return size_; }

  template <class T = uint8_t>
  T* as() const {
    return static_cast<T*>(data_);
  }

  // Makes room for `bytes`. Growing discards the contents.
  void ensure(size_t bytes) {
    if (bytes > size_) *this = Memory(bytes + bytes / 2);
  }

  // Gives back the system's pages that lie wholly in this range. Each then holds zeros or what it held.
  void discard(size_t offset, size_t bytes);

 private:
  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace tokenloom
