// Mappings that last as long as the memory that they are attached to.
//
// An artifact's tensors lie in one block, which AOTInductor frees when its model is dropped. loading.cpp sees that
// happen, and the KV cache goes with the block.
#pragma once

#include <cstddef>

namespace qtool {

// Takes over a mapping, and unmaps the one that `owner` had before.
void attach(const void* owner, void* mapping, size_t size);

// The mapping of this size that is attached to `owner`, or null.
void* attached(const void* owner, size_t size);

// Unmaps all that is attached to an address in this block.
void unmap_attached(const void* block, size_t size);

}  // namespace qtool
