#include "context.h"

#include <algorithm>

#include "facts.h"
#include "failure.h"

namespace qtool {
namespace {

using std::to_string;

// These are added to a call's positions to say what it is for. runtime/runners/aoti.py has them as `MtpCall`.
constexpr int64_t kKeepStreams = int64_t{1} << 33;
constexpr int64_t kFollow = int64_t{2} << 33;
constexpr int64_t kExtend = int64_t{3} << 33;

void check_id(int32_t token) {
  if (token >= 0 && token < kFacts.vocab_size) return;
  throw Failure(QTOOL_BAD_ARGUMENT, "The token " + to_string(token) + " is outside the vocabulary, which has " +
                                        to_string(kFacts.vocab_size) + ". Use the model's own tokenizer.");
}

int32_t likeliest(const std::vector<float>& logits) { return std::ranges::max_element(logits) - logits.begin(); }

}  // namespace

Context::Context(int threads, const qtool_options& options)
    : container_(threads, options.gpu), uses_mtp_(options.use_mtp) {
  tokens_.reserve(kFacts.capacity);  // So recording a step that has run cannot fail.
}

void Context::check_room(int64_t count) const {
  if (length() + count <= kFacts.capacity) return;
  throw Failure(QTOOL_CONTEXT_FULL, "The sequence has " + to_string(length()) + " of at most " +
                                        to_string(kFacts.capacity) + " tokens, so " + to_string(count) +
                                        " more do not fit. Truncate it, or export with a greater --max-seq-length.");
}

void Context::step(std::span<const int32_t> tokens, int32_t rows, std::span<float> logits) {
  if (rows < 0 || rows > std::ssize(tokens)) {
    throw Failure(QTOOL_BAD_ARGUMENT, "rows is " + to_string(rows) + ". It must be from 0 to the count of tokens.");
  }
  check_room(tokens.size());
  for (const int32_t token : tokens) check_id(token);
  const size_t needed = size_t(rows) * kFacts.vocab_size;
  if (logits.size() < needed) {
    throw Failure(QTOOL_BUFFER_TOO_SMALL, "The logits take " + to_string(needed) +
                                              " floats, and the buffer has room for " + to_string(logits.size()) + ".");
  }
  if (rows <= 1) {
    append(tokens, /*rows=*/1, rows == 1 ? logits.data() : nullptr);
    return;
  }
  if (rows < std::ssize(tokens)) append(tokens.first(tokens.size() - rows), /*rows=*/1, /*logits=*/nullptr);
  append(tokens.last(rows), rows, logits.data());
}

void Context::append(std::span<const int32_t> tokens, int32_t rows, float* logits) {
  forward(tokens, length() + (uses_mtp_ ? kKeepStreams : 0), rows, logits);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

// A call that fails halfway may leave a recurrent state or a ring half written, so none may follow it.
void Context::forward(std::span<const int32_t> tokens, int64_t first_position, int32_t rows, float* logits) {
  if (has_failed_) throw Failure(QTOOL_FAILED, "An earlier step of this model failed. Destroy it, and create another.");
  has_failed_ = true;
  container_.forward(tokens, first_position, rows, logits);
  has_failed_ = false;
}

// The artifact itself goes back when a call starts at an earlier position.
void Context::truncate(int32_t kept) {
  if (kept < 0 || kept > length()) {
    throw Failure(QTOOL_BAD_ARGUMENT,
                  "The sequence has " + to_string(length()) + " tokens, so it cannot keep " + to_string(kept) + ".");
  }
  tokens_.resize(kept);
  followed_ = std::min(followed_, std::max(kept - 1, 0));
}

// The head's position i reads the model's stream at position i, and the token at position i + 1.
void Context::draft(int32_t next_token, std::span<int32_t> guesses) {
  if (!uses_mtp_) throw Failure(QTOOL_BAD_ARGUMENT, "To draft, create the model with the option use_mtp.");
  if (tokens_.empty()) throw Failure(QTOOL_BAD_ARGUMENT, "The sequence is empty. Run a step before the first draft.");
  check_id(next_token);
  check_room(1 + guesses.size());

  std::vector<int32_t> following(tokens_.begin() + followed_ + 1, tokens_.end());
  following.push_back(next_token);
  std::vector<float> logits(kFacts.vocab_size);
  forward(following, kFollow + followed_, /*rows=*/1, logits.data());
  followed_ = length() - 1;  // The last position has read a token that the caller may yet replace.
  guesses[0] = likeliest(logits);
  for (size_t index = 1; index < guesses.size(); ++index) {
    forward(guesses.subspan(index - 1, 1), kExtend + length() + index - 1, /*rows=*/1, logits.data());
    guesses[index] = likeliest(logits);
  }
}

}  // namespace qtool
