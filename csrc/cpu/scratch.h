// Working memory for one call, or for a series of alike calls.
#pragma once

#include <cstddef>

namespace hf_paged {

class Scratch {
 public:
  // Mapped memory returns to the system when it is freed, which the heap's may not; but it is dear to touch first.
  enum class Source { heap, mapped };

  explicit Scratch(Source source);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Uninitialized and aligned to a cache line. Throws std::bad_alloc, so call it before the threads start.
  void* take(size_t bytes);
  // Ends the life of all that was taken. The n-th `take` from now reuses the n-th buffer if that is large enough.
  void rewind();

 private:
  struct Buffer;
  void release(Buffer&);

  Source source_;
  Buffer* first_ = nullptr;
  Buffer** next_ = &first_;
};

}  // namespace hf_paged
