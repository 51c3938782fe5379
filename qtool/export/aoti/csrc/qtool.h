/* The C interface of a .so that qtool exported. This header is the same for every model, and is valid C99 and C++.
 *
 * Link to the .so, or open it with dlopen. Every .so has the same function names, so a program that uses several opens
 * each with dlopen(path, RTLD_NOW | RTLD_LOCAL), and finds its functions with dlsym.
 *
 * No function throws or ends the process. One that fails returns a status other than QTOOL_OK, and leaves a message for
 * qtool_last_error. Any thread may call any function, but each model takes one call at a time.
 */
#ifndef QTOOL_H
#define QTOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* A later version only adds to an earlier one. */
#define QTOOL_INTERFACE_VERSION 1

typedef int32_t qtool_status;
enum {
  QTOOL_OK = 0,
  /* After one of these four, the model is as it was before the call. */
  QTOOL_BAD_ARGUMENT = 1,
  QTOOL_CONTEXT_FULL = 2,
  QTOOL_BUFFER_TOO_SMALL = 3,
  QTOOL_NO_SUCH_FILE = 4,
  /* The .so is not as it was exported. */
  QTOOL_DAMAGED = 5,
  /* A model whose step has given one of these two runs no more. Destroy it. */
  QTOOL_OUT_OF_MEMORY = 6,
  QTOOL_FAILED = 7
};

/* Returns the message of the calling thread's latest failure, or "". It lasts until that thread's next failure. */
const char* qtool_last_error(void);

/* ---- What the .so holds. These functions need no model. ---- */

/* Returns the QTOOL_INTERFACE_VERSION that the .so was built with. */
int32_t qtool_interface_version(void);

/* Returns the number of logits in a row. A token's id is below it. */
int32_t qtool_vocab_size(void);

/* Returns the most tokens that a sequence can have. */
int32_t qtool_capacity(void);

/* Returns the id of a token that ends a generation. Count `index` up from 0, until the result is -1. */
int32_t qtool_stop_token(int32_t index);

/* Returns 1 if the .so holds an MTP head, for qtool_draft, and otherwise 0. */
int32_t qtool_has_mtp(void);

/* Returns the name of a file that the .so carries, such as "qtool.json" (the manifest), "tokenizer.json" or
 * "tokenizer_config.json". Count `index` up from 0, until the result is NULL. */
const char* qtool_file_name(int32_t index);

/* Sets `*size` to the file's number of bytes. */
qtool_status qtool_file_size(const char* name, size_t* size);

/* Copies the file into a buffer of `buffer_size` bytes. No zero byte is added after it. */
qtool_status qtool_read_file(const char* name, void* buffer, size_t buffer_size);

/* ---- Running the model. ---- */

/* A copy of the weights, its threads, and one sequence of tokens. Models share nothing. */
typedef struct qtool_model qtool_model;

/* Zero is the default of every field. */
typedef struct qtool_options {
  int32_t threads;       /* The default is OMP_NUM_THREADS, or else one for each core that the process may use. */
  int32_t gpu;           /* The index of the GPU, if the .so is for one. */
  int32_t use_mtp;       /* If this is not 0, each step keeps what qtool_draft needs. */
  int32_t skip_checksum; /* If this is not 0, loading is quicker, but damaged weights would run. */
  int32_t reserved[12];  /* These must be 0. */
} qtool_options;

/* Loads the weights, and sets `*model` to a model with an empty sequence, or to NULL on failure.
 * `options` may be NULL. */
qtool_status qtool_create(const qtool_options* options, qtool_model** model);

/* Appends `count` tokens to the sequence, and writes the logits after each of the last `rows` of them.
 *
 * `rows` is 1 to generate, `count` to score a text or to check a draft, and 0 for no logits. The buffer has room for
 * `logits_count` floats, which must be at least rows * qtool_vocab_size(). It is in host memory, also for a GPU. */
qtool_status qtool_step(qtool_model* model, const int32_t* tokens, int32_t count, int32_t rows, float* logits,
                        size_t logits_count);

/* Forgets all but the first `length` tokens. With 0, a new sequence starts. A model with a sliding window or recurrent
 * layers may have to run some of the kept tokens again, which it does in the next step. */
qtool_status qtool_truncate(qtool_model* model, int32_t length);

/* Writes the MTP head's guess at the `count` tokens that follow `next_token`, which has been chosen but not yet
 * appended. The sequence stays as it is. The model must have been created with `use_mtp`. */
qtool_status qtool_draft(qtool_model* model, int32_t next_token, int32_t* draft, int32_t count);

/* Each of these two returns -1 if `model` is NULL. */
int32_t qtool_length(const qtool_model* model);
int32_t qtool_threads(const qtool_model* model);

/* Frees the model's memory and ends its threads. NULL is allowed. */
void qtool_destroy(qtool_model* model);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* QTOOL_H */
