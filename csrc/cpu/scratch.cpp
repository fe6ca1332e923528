#include "cpu/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace hf_paged {
namespace {

constexpr std::align_val_t kCacheLine{64};

void* map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

}  // namespace

struct Scratch::Buffer {
  void* data = nullptr;
  size_t bytes = 0;
  Buffer* next = nullptr;
};

Scratch::Scratch(Source source) : source_(source) {}

Scratch::~Scratch() {
  while (Buffer* buffer = first_) {
    first_ = buffer->next;
    release(*buffer);
    delete buffer;
  }
}

void* Scratch::take(size_t bytes) {
  if (!*next_) *next_ = new Buffer;
  Buffer& buffer = **next_;
  if (buffer.bytes < bytes) {
    bytes = std::max(bytes, 2 * buffer.bytes);  // A batch that grows a little each step must not remap each step.
    release(buffer);
    buffer.data = source_ == Source::mapped ? map(bytes) : operator new(bytes, kCacheLine);
    buffer.bytes = bytes;
  }
  next_ = &buffer.next;
  return buffer.data;
}

void Scratch::rewind() { next_ = &first_; }

void Scratch::release(Buffer& buffer) {
  if (!buffer.data) return;
  if (source_ == Source::mapped) {
    munmap(buffer.data, buffer.bytes);
  } else {
    operator delete(buffer.data, kCacheLine);
  }
  buffer.data = nullptr;
  buffer.bytes = 0;
}

}  // namespace hf_paged
