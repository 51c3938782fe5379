// Continues a text with a .so that qtool exported. The program needs no libtorch.
//
//   apt-get install nlohmann-json3-dev libonig-dev libutf8proc-dev
//   qtool export smollm2-135m --quant int4 -o model.so --header qtool.h
//   c++ -std=c++20 -O2 -I. examples/cpp/*.cpp -L. -l:model.so -Wl,-rpath,'$ORIGIN' -lonig -lutf8proc -o generate
//   ./generate "Once upon a time" 50
#include <algorithm>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "qtool.h"
#include "tokenizer.h"

namespace {

constexpr int kDefaultNewTokens = 200;

void check(qtool_status status) {
  if (status != QTOOL_OK) throw std::runtime_error(qtool_last_error());
}

std::string read_file(const char* name) {
  size_t size = 0;
  check(qtool_file_size(name, &size));
  std::string contents(size, '\0');
  check(qtool_read_file(name, contents.data(), contents.size()));
  return contents;
}

bool is_stop_token(int32_t token) {
  for (int32_t index = 0; qtool_stop_token(index) != -1; ++index) {
    if (qtool_stop_token(index) == token) return true;
  }
  return false;
}

void generate(const std::string& prompt, int max_new_tokens) {
  if (qtool_interface_version() < QTOOL_INTERFACE_VERSION) {
    throw std::runtime_error("The model is older than this program's qtool.h. Export it again.");
  }
  const Tokenizer tokenizer(read_file("tokenizer.json"));
  tokenizer.check(read_file("tokenizer_checks.json"));
  std::vector<int32_t> tokens = tokenizer.encode(prompt);

  qtool_model* created = nullptr;
  check(qtool_create(/*options=*/nullptr, &created));
  const std::unique_ptr<qtool_model, void (*)(qtool_model*)> model(created, qtool_destroy);

  // The first step has the whole prompt, and each later one has the token that was just chosen.
  std::vector<float> logits(qtool_vocab_size());
  for (int generated = 0; generated < max_new_tokens; ++generated) {
    if (qtool_length(model.get()) == qtool_capacity()) {
      std::cerr << "\nThe context is full.\n";
      break;
    }
    check(qtool_step(model.get(), tokens.data(), tokens.size(), /*rows=*/1, logits.data(), logits.size()));
    const int32_t likeliest = std::ranges::max_element(logits) - logits.begin();
    if (is_stop_token(likeliest)) break;
    std::cout << tokenizer.bytes_of(likeliest) << std::flush;
    tokens = {likeliest};
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: " << argv[0] << " PROMPT [MAX_NEW_TOKENS]\n";
    return 2;
  }
  try {
    generate(argv[1], argc == 3 ? std::stoi(argv[2]) : kDefaultNewTokens);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
