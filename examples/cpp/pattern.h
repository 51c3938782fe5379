// Regular expressions on UTF-8, by Oniguruma, which is the engine that Hugging Face's tokenizers library uses.
#pragma once

#include <oniguruma.h>

#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

class Pattern {
 public:
  explicit Pattern(std::string_view source) {
    OnigEncoding utf8 = ONIG_ENCODING_UTF8;
    onig_initialize(&utf8, 1);
    OnigRegex compiled;
    OnigErrorInfo ignored;
    const int status = onig_new(&compiled, bytes(source), bytes(source) + source.size(), ONIG_OPTION_NONE, utf8,
                                ONIG_SYNTAX_DEFAULT, &ignored);
    if (status != ONIG_NORMAL) throw std::runtime_error("The tokenizer has a pattern that does not compile.");
    regex_.reset(compiled, onig_free);
  }

  // Returns the matches, as views of the text. An empty match is an error.
  std::vector<std::string_view> matches(std::string_view text) const {
    const auto free_region = [](OnigRegion* region) { onig_region_free(region, /*free_self=*/1); };
    const std::unique_ptr<OnigRegion, decltype(free_region)> region(onig_region_new());
    const OnigUChar* const first = bytes(text);
    const OnigUChar* const end = first + text.size();
    std::vector<std::string_view> found;
    for (const OnigUChar* from = first; from < end; from = first + region->end[0]) {
      const int start = onig_search(regex_.get(), first, end, from, end, region.get(), ONIG_OPTION_NONE);
      if (start == ONIG_MISMATCH) break;
      if (start < 0 || start == region->end[0]) throw std::runtime_error("The tokenizer's pattern fails on this text.");
      found.push_back(text.substr(start, region->end[0] - start));
    }
    return found;
  }

 private:
  static const OnigUChar* bytes(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.data()); }

  std::shared_ptr<OnigRegexType> regex_;
};
