// A launch plan on the GPU: its kernels, its CUDA graphs, and the memory of its cache and activations.
// export/aoti/launch_plan.py writes the plan, and describes its format.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "driver_api.h"
#include "sequence_history.h"
#include "snapshots.h"

namespace {

using driver::DeviceAddress;
using driver::Handle;

constexpr int64_t kPadding = -1;  // A token at this position changes no state.

// Tells whether the user has switched off this one of the optimizations that kernels/gpu/optimizations.py lists.
bool is_disabled(const char* name) {
  const char* const names = std::getenv("QTOOL_GPU_DISABLE");
  return names && std::strstr(names, name);
}

// Reads the plan's table in order.
class PlanReader {
 public:
  explicit PlanReader(const int64_t* plan) : cursor_(plan + 1), blob_(reinterpret_cast<const char*>(plan + plan[0])) {}

  int64_t number() { return *cursor_++; }
  const char* bytes() { return blob_ + number(); }

 private:
  const int64_t* cursor_;
  const char* blob_;
};

class LoadedPlan {
 public:
  LoadedPlan(const int64_t* plan, DeviceAddress weights) : weights_(weights) {
    PlanReader reader(plan);
    capacity_ = reader.number();
    vocab_size_ = reader.number();
    hidden_row_bytes_ = reader.number();
    const size_t state_bytes = reader.number();
    overwritten_.resize(reader.number());
    for (qtool::StateBytes& part : overwritten_) {
      part.offset = reader.number();
      part.size = reader.number();
      part.window = reader.number();
      part.positions = reader.number();
    }
    kernels_.resize(reader.number());
    for (Kernel& kernel : kernels_) kernel = load_kernel(reader);
    state_ = driver::create("cuMemAlloc_v2", "cuMemFree_v2", state_bytes);

    try {
      load_programs(reader, /*may_overlap=*/!is_disabled("dependent-launch"));
    } catch (const std::runtime_error& error) {
      if (!has_dependent_launches_) throw;
      std::fprintf(stderr, "%s. Capturing the CUDA graphs again, without dependent launches.\n", error.what());
      load_programs(reader, /*may_overlap=*/false);
    }
  }

  // The kernels trust their inputs, so this must pass before `run`.
  void check(const std::vector<int64_t>& ids, const std::vector<int64_t>& positions) const {
    require(positions.size() == ids.size(), "input_pos must have one position for each token");
    for (const int64_t id : ids) {
      require(id >= 0 && id < vocab_size_, "a token id has no row in the embedding");
    }
    const int64_t count = ids.size();
    const int64_t start = positions[0];
    require(start >= 0 && start <= capacity_ - count, "a position is outside the cache");
    for (int64_t index = 0; index < count; ++index) {
      require(positions[index] == start + index, "positions must be consecutive");
    }
    require(start <= history_.length(), "positions must go on from those already run, or go back");
  }

  // Queues `ids` from position `start`. They are `rows` equal runs, and `logits` gets one row after each run.
  void run(const std::vector<int64_t>& ids, int64_t start, int64_t rows, DeviceAddress logits, Handle stream) {
    const qtool::Reach reach(overwritten_);
    const size_t snapshot_bytes = overwritten_.empty() ? 0 : overwritten_.back().offset + overwritten_.back().size;
    Snapshots memory{snapshot_buffers_, reinterpret_cast<DeviceAddress>(state_.get()), snapshot_bytes, stream};
    const auto append = [&](int64_t first, int64_t end, const Wanted& wanted, bool is_trial) {
      const std::span<const int64_t> tokens(ids_.data() + first, end - first);
      history_.append(end - first, reach, memory, [&] { run_tokens(tokens, first, wanted, stream); }, is_trial);
    };

    const int64_t kept = history_.go_back(start, memory);
    ids_.resize(start);
    ids_.insert(ids_.end(), ids.begin(), ids.end());
    const int64_t count = ids.size();
    const int64_t end = start + count;
    const Wanted wanted{.rows = rows, .run_length = count / rows, .logits = logits};
    // As on a CPU, the few tokens that a rejected draft has cost run in the same step as the call's own.
    const int64_t lost = start - kept;
    const bool is_draft = rows > 1 && count <= qtool::kLongestTrial;
    const bool follows_draft = lost > 0 && lost <= qtool::kLongestTrial && (is_draft || count == 1);
    if (follows_draft && lost + count <= qtool::kLongestTrial) {
      append(kept, end, wanted, /*is_trial=*/true);
      return;
    }
    if (lost) append(kept, start, Wanted{}, /*is_trial=*/follows_draft);
    append(start, end, wanted, /*is_trial=*/is_draft);
  }

 private:
  struct Kernel {
    driver::Owned module;
    Handle function;
    int threads;
    int shared_bytes;
  };

  // The `Program` of runtime/replay/recording.py defines these fields.
  struct Program {
    int64_t tokens;
    int64_t logit_rows;  // This is `tokens`, or else 1 for the last token that is not padding.
    DeviceAddress inputs;
    DeviceAddress hidden;
    DeviceAddress logits;
    driver::Owned graph;
  };

  // Some tokens end with `rows` runs of `run_length`, and `logits` gets one row after each of those.
  struct Wanted {
    int64_t rows = 0;
    int64_t run_length = 0;
    DeviceAddress logits = 0;
  };

  size_t logits_bytes(int64_t rows) const { return rows * vocab_size_ * sizeof(float); }

  static Kernel load_kernel(PlanReader& reader) {
    Kernel kernel{};
    const char* const cubin = reader.bytes();
    const char* const name = reader.bytes();
    kernel.threads = reader.number();
    kernel.shared_bytes = reader.number();
    kernel.module = driver::create("cuModuleLoadData", "cuModuleUnload", cubin);
    driver::call("cuModuleGetFunction", &kernel.function, kernel.module.get(), name);
    constexpr int kDefaultSharedLimit = 48 << 10;  // A kernel that needs more shared memory must ask for it.
    if (kernel.shared_bytes > kDefaultSharedLimit) {
      driver::call("cuFuncSetAttribute", kernel.function, driver::kAttributeMaxDynamicSharedBytes, kernel.shared_bytes);
    }
    return kernel;
  }

  // Reads a base and an offset, and returns their sum. The bases are in the order of `Base` in launch_memory.py.
  uint64_t read_value(PlanReader& reader) const {
    const uint64_t bases[] = {0, weights_, reinterpret_cast<DeviceAddress>(state_.get())};
    const uint64_t base = bases[reader.number()];
    return base + reader.number();
  }

  void enqueue_launch(PlanReader& reader, Handle stream, bool may_overlap) {
    const Kernel& kernel = kernels_[reader.number()];
    driver::LaunchConfig config{};
    for (unsigned& size : config.grid) size = reader.number();
    config.block[0] = kernel.threads;
    config.block[1] = 1;
    config.block[2] = 1;
    config.shared_bytes = kernel.shared_bytes;
    config.stream = stream;
    const bool is_dependent = reader.number() && may_overlap;
    has_dependent_launches_ |= is_dependent;
    // Every argument is held in 64 bits, of which the driver takes as many low ones as the kernel declares.
    std::vector<uint64_t> arguments(reader.number());
    std::vector<void*> pointers;
    for (uint64_t& argument : arguments) {
      argument = read_value(reader);
      pointers.push_back(&argument);
    }
    driver::launch_kernel(kernel.function, config, pointers.data(), is_dependent);
  }

  Program load_program(PlanReader& reader, Handle stream, bool may_overlap) {
    Program program{};
    program.tokens = reader.number();
    program.logit_rows = reader.number();
    program.inputs = read_value(reader);
    program.hidden = read_value(reader);
    program.logits = read_value(reader);
    const int64_t launch_count = reader.number();
    program.graph = driver::capture_graph(stream, [&] {
      for (int64_t index = 0; index < launch_count; ++index) enqueue_launch(reader, stream, may_overlap);
    });
    return program;
  }

  // Without `may_overlap`, even a dependent launch starts only when the one ahead of it has ended.
  void load_programs(PlanReader reader, bool may_overlap) {
    // The default stream cannot be captured. A graph may be launched on any stream afterwards.
    const driver::Owned stream = driver::create("cuStreamCreate", "cuStreamDestroy_v2", driver::kStreamNonBlocking);
    programs_.resize(reader.number());
    for (Program& program : programs_) program = load_program(reader, stream.get(), may_overlap);
    head_ = load_program(reader, stream.get(), may_overlap);
  }

  // Returns the smallest program that takes this many tokens, or else the largest.
  const Program& program_for(int64_t tokens) const {
    for (const Program& program : programs_) {
      if (program.tokens >= tokens) return program;
    }
    return programs_.back();
  }

  // Does the work of `run`, once the states have seen exactly the tokens before `start`.
  void run_tokens(std::span<const int64_t> ids, int64_t start, const Wanted& wanted, Handle stream) {
    const int64_t total = ids.size();
    int64_t row = 0;
    for (int64_t done = 0; done < total;) {
      const Program& program = program_for(total - done);
      const int64_t count = std::min(total - done, program.tokens);
      launch(program, ids.data() + done, count, start + done, stream);
      // This gives the place, in the program, of the token that ends a run.
      const auto token_of = [&](int64_t run) { return total - 1 - (wanted.rows - 1 - run) * wanted.run_length - done; };
      const bool has_all_logits = done + count == total && row == 0 && (wanted.rows == 1 || program.logit_rows > 1);
      if (has_all_logits) {
        copy_logits(program, program.logit_rows > 1 ? token_of(0) : 0, wanted, stream);
        return;
      }
      for (; row < wanted.rows && token_of(row) < count; ++row) {
        send_to_head(program.hidden + token_of(row) * hidden_row_bytes_, row, wanted.rows, wanted.logits, stream);
      }
      done += count;
    }
  }

  // Copies the wanted rows of a program's own logits, of which the first is `first_row`.
  void copy_logits(const Program& program, int64_t first_row, const Wanted& wanted, Handle stream) const {
    const int64_t rows_per_copy = wanted.run_length == 1 ? wanted.rows : 1;
    for (int64_t row = 0; row < wanted.rows; row += rows_per_copy) {
      const DeviceAddress source = program.logits + logits_bytes(first_row + row * wanted.run_length);
      const DeviceAddress target = wanted.logits + logits_bytes(row);
      driver::call("cuMemcpyDtoDAsync_v2", target, source, logits_bytes(rows_per_copy), stream);
    }
  }

  // Runs `count` tokens, padded to the program's size.
  void launch(const Program& program, const int64_t* ids, int64_t count, int64_t start, Handle stream) const {
    std::vector<int64_t> inputs(ids, ids + count);
    inputs.resize(program.tokens, 0);
    for (int64_t index = 0; index < program.tokens; ++index) {
      inputs.push_back(index < count ? start + index : kPadding);
    }
    const int64_t last_row = count - 1;
    inputs.push_back(last_row);
    // The vector's memory is not pinned, so the driver has made its own copy by the time that it returns.
    driver::call("cuMemcpyHtoDAsync_v2", program.inputs, inputs.data(), inputs.size() * sizeof(int64_t), stream);
    driver::call("cuGraphLaunch", program.graph.get(), stream);
  }

  // Gathers the hidden state of row `row` of the result. The head runs when it is full, or has the last row.
  void send_to_head(DeviceAddress hidden_row, int64_t row, int64_t rows, DeviceAddress logits, Handle stream) const {
    const int64_t place = row % head_.tokens;
    driver::call("cuMemcpyDtoDAsync_v2", head_.hidden + place * hidden_row_bytes_, hidden_row, hidden_row_bytes_,
                 stream);
    const int64_t gathered = place + 1;
    if (gathered < head_.tokens && row + 1 < rows) return;
    driver::call("cuGraphLaunch", head_.graph.get(), stream);
    const DeviceAddress target = logits + logits_bytes(row - place);
    driver::call("cuMemcpyDtoDAsync_v2", target, head_.logits, logits_bytes(gathered), stream);
  }

  const DeviceAddress weights_;
  int64_t capacity_ = 0;
  int64_t vocab_size_ = 0;
  size_t hidden_row_bytes_ = 0;
  bool has_dependent_launches_ = false;
  std::vector<qtool::StateBytes> overwritten_;  // These lie together, at the start of the state.
  qtool::SequenceHistory history_;
  std::vector<int64_t> ids_;  // The sequence's tokens are kept to run them again, if going back loses some.
  SnapshotBuffers snapshot_buffers_;
  // Members are destroyed in reverse, so the graphs go before the kernels and the memory that they use.
  std::vector<Kernel> kernels_;
  driver::Owned state_;
  std::vector<Program> programs_;
  Program head_{};
};

}  // namespace
