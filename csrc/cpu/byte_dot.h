// Whether this processor adds four products of bytes in one instruction: VNNI on x86, and SDOT on Arm.
#pragma once

namespace hf_paged {

// For vectors of this many lanes.
bool has_byte_dot(int lanes);

}  // namespace hf_paged
