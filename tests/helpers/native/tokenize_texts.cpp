// Runs the C++ example's tokenizer. The input is a tokenizer.json, and then texts, each followed by a zero byte.
// Each line of the output has a text's ids, or "refused". A line of ids ends with the hexadecimal of their bytes.
#include <cstdio>
#include <iostream>

#include "tokenizer.h"

int main() try {
  std::string text;
  getline(std::cin, text, '\0');
  const Tokenizer tokenizer(text);
  while (getline(std::cin, text, '\0')) {
    try {
      const std::vector<int32_t> ids = tokenizer.encode(text);
      for (const int32_t id : ids) printf("%d ", id);
      printf("x");
      for (const int32_t id : ids) {
        for (const unsigned char byte : tokenizer.bytes_of(id)) printf("%02x", byte);
      }
      printf("\n");
    } catch (const std::runtime_error&) {
      printf("refused\n");
    }
  }
} catch (const std::runtime_error& error) {
  std::cerr << error.what();
  return 1;
}
