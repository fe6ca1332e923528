// Bad input becomes Python's ValueError. Not for the kernels, which are built once for each instruction set.
#pragma once

#include <sstream>
#include <stdexcept>

namespace hf_paged {

template <class... Parts>
[[noreturn]] [[gnu::noinline]] void refuse(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace hf_paged
