// Memory that belongs to one loaded copy of an artifact, and is freed with it.
//
// An artifact stores its tensors in its file, where a KV cache would be hundreds of megabytes of zeros. So it stores a
// small stub of zeros instead, and the real memory is attached to the stub on first use.
//
// AOTInductor gives an op no place to keep state, and does not tell it when a model is dropped. But each copy's tensors
// lie in one block, which is freed then. loading.cpp sees that call of `free`, and releases all that is attached to the
// block. Only artifacts contain attached_memory.cpp. In Python, state lies in ordinary tensors.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool {

// cpu_kernel.py makes stubs of the same size.
constexpr int64_t kStubBytes = 64;

// Returns the memory that is attached to a stub. It is all zeros at first.
uint8_t* memory_of_stub(uint8_t* stub, size_t bytes);

// Takes over a mapping, which then lasts as long as the memory at `owner`. It replaces any that `owner` had.
void attach(const void* owner, void* mapping, size_t bytes);

// Unmaps all that is attached to any address in this block.
void release_attached(const void* block, size_t bytes);

}  // namespace qtool
