// A stack to switch to. swapcontext makes a system call at every switch, so it serves only to enter a new fiber.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>

namespace emulator {

class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which never returns. What it was doing before is abandoned.
  void restart(void (*entry)(), int index) {
    if (!stack_) {
      stack_ = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (stack_ == MAP_FAILED || mprotect(stack_, kGuardBytes, PROT_NONE)) std::abort();
    }
    getcontext(&start_);
    start_.uc_stack.ss_sp = static_cast<char*>(stack_) + kGuardBytes;
    start_.uc_stack.ss_size = kStackBytes - index % 64 * 320;  // Stacks that all end alike fight for one cache set.
    start_.uc_link = nullptr;
    makecontext(&start_, entry, 0);
    fresh_ = true;
  }

  // Call it on the running fiber. One that was never restarted stands for the caller's own stack.
  [[gnu::noinline]] void switch_to(Fiber& next) {
    if (!__builtin_setjmp(registers_)) next.resume();
  }

 private:
  static constexpr size_t kGuardBytes = 64 << 10, kStackBytes = 256 << 10;

  [[noreturn, gnu::noinline]] void resume() {
    if (fresh_) {
      fresh_ = false;
      setcontext(&start_);
    }
    __builtin_longjmp(registers_, 1);
  }

  intptr_t registers_[5];
  bool fresh_ = false;
  void* stack_ = nullptr;
  ucontext_t start_;
};

}  // namespace emulator
