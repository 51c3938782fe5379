// The functions of qtool.h. They check what C cannot, and turn every exception into a status and a message.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "context.h"
#include "facts.h"
#include "failure.h"
#include "own_file.h"
#include "qtool.h"
#include "thread_count.h"
#include "zip_formats.h"

using namespace qtool;

struct qtool_model {
  qtool_model(int threads, const qtool_options& options) : context(threads, options) {}

  Context context;
  std::atomic<bool> is_in_use = false;
};

namespace {

using std::to_string;

// The buffer is fixed, so that a lack of memory can be reported too.
thread_local char last_error[1024];

qtool_status fail(qtool_status status, const char* message) {
  snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Action>
qtool_status status_of(const Action& action) {
  try {
    action();
    return QTOOL_OK;
  } catch (const Failure& failure) {
    return fail(failure.status, failure.what());
  } catch (const std::bad_alloc&) {
    return fail(QTOOL_OUT_OF_MEMORY, "There is not enough memory.");
  } catch (const std::exception& error) {
    return fail(QTOOL_FAILED, error.what());
  } catch (...) {
    return fail(QTOOL_FAILED, "The call failed, and gave no reason.");
  }
}

void require(bool condition, const char* message) {
  if (!condition) throw Failure(QTOOL_BAD_ARGUMENT, message);
}

// Runs action(context), unless another thread is in a call of the same model.
template <class Action>
qtool_status with_context(qtool_model* model, const Action& action) {
  if (!model) return fail(QTOOL_BAD_ARGUMENT, "model is NULL.");
  if (model->is_in_use.exchange(true)) {
    return fail(QTOOL_BAD_ARGUMENT, "Another thread is using this model. Take turns, or create one for each thread.");
  }
  const qtool_status status = status_of([&] { action(model->context); });
  model->is_in_use = false;
  return status;
}

const CarriedFile& find_file(const char* name) {
  require(name, "name is NULL.");
  for (const CarriedFile& file : std::span(kFacts.files, kFacts.file_count)) {
    if (strcmp(file.name, name) == 0) return file;
  }
  throw Failure(QTOOL_NO_SUCH_FILE, "The model carries no " + std::string(name) + ". qtool_file_name lists its files.");
}

void check_options(const qtool_options& options) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    throw Failure(QTOOL_BAD_ARGUMENT, "The option threads is " + to_string(options.threads) +
                                          ". Give 0 for the default, or up to " + to_string(kMostThreads) + ".");
  }
  require(!options.use_mtp || kFacts.has_mtp, "This model has no MTP head, so the option use_mtp must be 0.");
  require(std::ranges::all_of(options.reserved, [](int32_t field) { return field == 0; }),
          "An option is set that this version of the interface lacks. Start from options that are all 0.");
}

}  // namespace

const char* qtool_last_error() { return last_error; }

int32_t qtool_interface_version() { return QTOOL_INTERFACE_VERSION; }

int32_t qtool_vocab_size() { return kFacts.vocab_size; }

int32_t qtool_capacity() { return kFacts.capacity; }

int32_t qtool_stop_token(int32_t index) {
  return index >= 0 && index < kFacts.stop_token_count ? kFacts.stop_tokens[index] : -1;
}

int32_t qtool_has_mtp() { return kFacts.has_mtp; }

const char* qtool_file_name(int32_t index) {
  return index >= 0 && index < kFacts.file_count ? kFacts.files[index].name : nullptr;
}

qtool_status qtool_file_size(const char* name, size_t* size) {
  return status_of([&] {
    require(size, "size is NULL.");
    *size = find_file(name).size;
  });
}

qtool_status qtool_read_file(const char* name, void* buffer, size_t buffer_size) {
  return status_of([&] {
    const CarriedFile& file = find_file(name);
    require(buffer || buffer_size == 0, "buffer is NULL.");
    if (buffer_size < file.size) {
      throw Failure(QTOOL_BUFFER_TOO_SMALL, std::string(name) + " has " + to_string(file.size) +
                                                " bytes, and the buffer has room for " + to_string(buffer_size) + ".");
    }
    const std::span contents(static_cast<uint8_t*>(buffer), file.size);
    if (!inflate({artifact_zip + file.offset, file.compressed_size}, contents) || crc32(0, contents) != file.crc) {
      throw Failure(QTOOL_DAMAGED, "The model's " + std::string(name) + " is damaged. Copy or export it again.");
    }
  });
}

qtool_status qtool_create(const qtool_options* given_options, qtool_model** model) {
  return status_of([&] {
    require(model, "model is NULL. Give the address of a pointer.");
    *model = nullptr;
    const qtool_options options = given_options ? *given_options : qtool_options{};
    check_options(options);
    if (!options.skip_checksum) check_own_file();
    *model = new qtool_model(options.threads ? options.threads : default_thread_count(), options);
  });
}

qtool_status qtool_step(qtool_model* model, const int32_t* tokens, int32_t count, int32_t rows, float* logits,
                        size_t logits_count) {
  return with_context(model, [&](Context& context) {
    require(count > 0, "A step needs at least one token.");
    require(tokens, "tokens is NULL.");
    require(logits || rows == 0, "logits is NULL. For no logits, give 0 rows.");
    context.step(std::span(tokens, count), rows, std::span(logits, logits ? logits_count : 0));
  });
}

qtool_status qtool_truncate(qtool_model* model, int32_t length) {
  return with_context(model, [&](Context& context) { context.truncate(length); });
}

qtool_status qtool_draft(qtool_model* model, int32_t next_token, int32_t* draft, int32_t count) {
  return with_context(model, [&](Context& context) {
    require(count > 0, "A draft needs at least one token.");
    require(draft, "draft is NULL.");
    context.draft(next_token, std::span(draft, count));
  });
}

int32_t qtool_length(const qtool_model* model) { return model ? model->context.length() : -1; }

int32_t qtool_threads(const qtool_model* model) { return model ? model->context.threads() : -1; }

void qtool_destroy(qtool_model* model) { delete model; }
