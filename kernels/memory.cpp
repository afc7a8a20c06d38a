#include "memory.h"

#include <new>
#include <utility>

#ifdef _WIN32
#ifndef NOMINMAX  // MinGW's C++ library has defined it already
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tokenloom {

Memory::Memory(size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
#ifdef _WIN32
  mapped_ = bytes;
  data_ = mapping_ = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (mapping_ == nullptr) throw std::bad_alloc();
#else
  const bool huge = bytes >= kHugePage;
  mapped_ = bytes + (huge ? kHugePage : 0);
  void* mapping =
      mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  data_ = mapping_ = mapping;
  if (huge) {
    data_ =
        reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(mapping) + kHugePage - 1) & ~(kHugePage - 1));
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);  // only advice: a refusal costs speed and nothing else
#endif
  }
#endif
}

void Memory::discard(size_t offset, size_t bytes) {
#ifdef _WIN32
  const size_t unit = 4096;
#else
  const size_t unit = static_cast<size_t>(sysconf(_SC_PAGESIZE));
#endif
  const size_t begin = (offset + unit - 1) / unit * unit;
  const size_t end = (offset + bytes) / unit * unit;
  if (begin >= end) return;
#if defined(_WIN32)
  VirtualAlloc(as() + begin, end - begin, MEM_RESET, PAGE_READWRITE);
#elif defined(__APPLE__)
  madvise(as() + begin, end - begin, MADV_FREE);  // there, MADV_DONTNEED frees nothing
#else
  madvise(as() + begin, end - begin, MADV_DONTNEED);
#endif
}

Memory::Memory(Memory&& other) noexcept { *this = std::move(other); }

Memory& Memory::operator=(Memory&& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(mapped_, other.mapped_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Memory::~Memory() {
  if (mapping_ == nullptr) return;
#ifdef _WIN32
  VirtualFree(mapping_, 0, MEM_RELEASE);
#else
  munmap(mapping_, mapped_);
#endif
}

}  // namespace tokenloom
