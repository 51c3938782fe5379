/* Uses a .so as a C program would, and prints the logits after each of some tokens, as raw floats.
 *
 *   c_client LIBRARY TOKEN...
 *
 * The program is linked to another .so, whose functions have the same names. It fails if libtorch gets loaded, or if
 * models that have been destroyed leave memory or threads behind, or if a model does not survive a fork.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "qtool.h"

enum { kThreads = 3, kMostTokens = 64, kWarmUpRounds = 10, kRounds = 30 };

static void expect(int condition, const char* claim) {
  if (condition) return;
  fprintf(stderr, "not so: %s\n", claim);
  exit(1);
}
#define EXPECT(condition) expect(condition, #condition)

static int count_lines(const char* path, const char* word) {
  char line[4096];
  int count = 0;
  FILE* file = fopen(path, "r");
  while (fgets(line, sizeof line, file)) count += strstr(line, word) != NULL;
  fclose(file);
  return count;
}

static long status_field(const char* name) {
  char line[4096];
  long value = -1;
  FILE* file = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, file)) {
    if (strncmp(line, name, strlen(name)) == 0) value = atol(line + strlen(name));
  }
  fclose(file);
  return value;
}

/* A thread that has been joined may be counted for a moment longer. */
static int ends_up_alone(void) {
  for (int tries = 0; tries < 1000 && status_field("Threads:") != 1; ++tries) usleep(10000);
  return status_field("Threads:") == 1;
}

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  expect(library != NULL, dlerror());
  EXPECT(chdir("/") == 0);
  mallopt(M_ARENA_MAX, 1); /* Each further arena would map memory of its own. */

  __typeof__(&qtool_create) create;
  __typeof__(&qtool_step) step;
  __typeof__(&qtool_destroy) destroy;
  *(void**)&create = dlsym(library, "qtool_create");
  *(void**)&step = dlsym(library, "qtool_step");
  *(void**)&destroy = dlsym(library, "qtool_destroy");
  EXPECT(create != qtool_create);

  int32_t tokens[kMostTokens];
  const int32_t count = argc - 2;
  for (int index = 0; index < count; ++index) tokens[index] = atoi(argv[2 + index]);
  const size_t logits_count = (size_t)count * qtool_vocab_size();
  float* logits = malloc(logits_count * sizeof(float));

  long mapped_kilobytes = 0;
  size_t heap_bytes = 0;
  for (int round = 0; round < kWarmUpRounds + kRounds; ++round) {
    if (round == kWarmUpRounds) {
      mapped_kilobytes = status_field("VmSize:") - mallinfo2().arena / 1024;
      heap_bytes = mallinfo2().uordblks;
    }
    qtool_options options = {.threads = kThreads};
    qtool_model* model;
    EXPECT(create(&options, &model) == QTOOL_OK);
    EXPECT(status_field("Threads:") == kThreads);
    EXPECT(step(model, tokens, count, count, logits, logits_count) == QTOOL_OK);
    destroy(model);
    EXPECT(ends_up_alone());
  }
  EXPECT(status_field("VmSize:") - (long)(mallinfo2().arena / 1024) < mapped_kilobytes + kRounds);
  EXPECT(mallinfo2().uordblks < heap_bytes + kRounds * 512);

  /* One child process only destroys a model that it has inherited, and another first runs it. */
  qtool_options options = {.threads = kThreads};
  qtool_model* inherited;
  EXPECT(create(&options, &inherited) == QTOOL_OK);
  usleep(100000); /* Its threads fall asleep. */
  for (int runs = 0; runs < 2; ++runs) {
    if (fork() == 0) {
      alarm(60);
      if (runs) {
        float* again = malloc(logits_count * sizeof(float));
        EXPECT(step(inherited, tokens, count, count, again, logits_count) == QTOOL_OK);
        EXPECT(memcmp(again, logits, logits_count * sizeof(float)) == 0 && status_field("Threads:") == kThreads);
      }
      destroy(inherited);
      _exit(0);
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
  }
  destroy(inherited);

  EXPECT(count_lines("/proc/self/maps", "libc.so") > 0);
  EXPECT(count_lines("/proc/self/maps", "libtorch") + count_lines("/proc/self/maps", "libgomp") == 0);
  fwrite(logits, sizeof(float), logits_count, stdout);
  return 0;
}
