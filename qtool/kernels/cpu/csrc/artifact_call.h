// The record of an artifact's one sequence, and the check of each call against it.
#pragma once

#include "arguments.h"
#include "sequence_history.h"

namespace qtool {
namespace {

// The record starts as zeros. The ids of the sequence's tokens follow it.
struct SequenceRecord {
  SequenceHistory history;  // It has the sequence's length. No block keeps a count of its own.
  bool has_long_factors;    // The cached keys were turned by LongRoPE's long factors.
  int64_t kept_streams;     // The last residual streams of this many first positions are kept for an MTP head.
  int64_t head_length;      // The head's own cache holds this many positions.
};

// The record has a page to itself. export/aoti/cpu_module.py has the same number.
constexpr int64_t kRecordBytes = 4096;
static_assert(sizeof(SequenceRecord) <= kRecordBytes);

// A caller who knows that its sequence will be long adds this to the positions, and gets the long factors at once.
constexpr int64_t kLongSequenceOffset = int64_t{1} << 32;

// A caller adds a multiple of this to the positions to say what a call is for. `MtpCall` in runtime/runners/aoti.py
// describes those that only an artifact with an MTP head takes.
constexpr int64_t kPurposeOffset = int64_t{1} << 33;
enum class Purpose { plain, keep_streams, follow, extend };

Purpose purpose_of(int64_t position) {
  const int64_t multiple = position / kPurposeOffset;
  const bool is_known = 0 <= multiple && multiple <= static_cast<int64_t>(Purpose::extend);
  return is_known ? static_cast<Purpose>(multiple) : Purpose::plain;
}

// A call of the artifact that has been checked against the record of its sequence.
//
// LongRoPE turns every position of a sequence by its short factors, until the sequence passes the model's original
// length. From then on it turns every position by the long factors, the earlier ones too. So the whole sequence runs
// again whenever the factors change. A model that never changes them has an `original_length` of 0.
struct Call {
  Call(AtenTensorHandle input_pos, int64_t tokens, AtenTensorHandle record_handle, int64_t capacity,
       int64_t original_length) {
    const bool follows_long_rope = original_length != 0;
    const Positions positions(input_pos, tokens);
    purpose = purpose_of(positions.first());
    int64_t offset = static_cast<int64_t>(purpose) * kPurposeOffset;
    const bool asks_for_long_factors = follows_long_rope && positions.first() - offset >= kLongSequenceOffset;
    if (asks_for_long_factors) offset += kLongSequenceOffset;
    start = positions.checked_start(/*first_token=*/0, tokens, capacity, offset);
    end = start + tokens;
    needs_long_factors = asks_for_long_factors || (follows_long_rope && end > original_length);

    uint8_t* const memory = state_memory(array_of(record_handle), kRecordBytes + capacity * sizeof(int64_t));
    record = reinterpret_cast<SequenceRecord*>(memory);
    ids = reinterpret_cast<int64_t*>(memory + kRecordBytes);
    const SequenceHistory& history = record->history;
    const int64_t length = is_for_head() ? record->head_length : history.length();
    require(start <= length, "positions must go on from those already run, or go back to an earlier one");
    if (purpose == Purpose::keep_streams || purpose == Purpose::follow) {
      require((is_for_head() ? end : start) <= record->kept_streams,
              "the artifact has not kept the streams of the earlier positions for an MTP head");
    }
    require(purpose != Purpose::extend || (tokens == 1 && start == length && start > 0),
            "an MTP head's own output serves only for its next position");
    if (is_for_head()) {
      kept = start;
    } else {
      kept = needs_long_factors == record->has_long_factors ? history.length_kept(start) : 0;
    }
  }

  bool is_for_head() const { return purpose == Purpose::follow || purpose == Purpose::extend; }

  Purpose purpose;
  SequenceRecord* record;
  int64_t* ids;
  // The states keep the positions [0, kept). Those in [kept, start) run again, and [start, end) are the call's own.
  int64_t kept;
  int64_t start;
  int64_t end;
  bool needs_long_factors;
};

}  // namespace
}  // namespace qtool
