// Runs a tokenizer.json of the byte-level BPE kind, which Llama 3, Qwen and SmolLM have.
//
// It gives the ids that Hugging Face's tokenizers library gives, or it throws. It refuses any other kind of file, such
// as Llama 2's or Gemma's, and any text on which the two could differ.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "pattern.h"

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& tokenizer_json);

  // Throws unless this tokenizer gives the ids in a model's tokenizer_checks.json.
  void check(const std::string& checks_json) const;

  // Adds any BOS and EOS. The text of a control token, such as <|im_start|>, stands for that token.
  std::vector<int32_t> encode(std::string_view text) const;

  // Returns what a token adds to a text, which may be a part of a character. A control token adds nothing.
  std::string bytes_of(int32_t token) const;

 private:
  using Ids = std::vector<int32_t>;

  // One step of cutting a text into words.
  struct Splitter {
    Pattern pattern;
    bool keeps_gaps;  // What lies between two matches is a word too.
  };

  struct Merge {
    int32_t rank;
    int32_t result;
  };

  void read_model(const nlohmann::json& model);
  void read_added_token(const nlohmann::json& token);
  void read_normalizer(const nlohmann::json& normalizer);
  void read_pre_tokenizer(const nlohmann::json& pre_tokenizer);
  void read_post_processor(const nlohmann::json& post_processor);

  void check_text(std::string_view text) const;
  void encode_with_added_tokens(std::string_view text, size_t pass, Ids& ids) const;
  void encode_plain(std::string_view text, size_t step, Ids& ids) const;
  void encode_word(std::string_view word, Ids& ids) const;

  std::unordered_map<std::string, int32_t> id_of_bytes_;
  std::unordered_map<int32_t, std::string> bytes_of_id_;
  std::map<std::pair<int32_t, int32_t>, Merge> merges_;
  bool prefers_whole_words_ = false;
  bool has_unknown_token_ = false;

  // Added tokens are found in two passes. The second has those that are marked `normalized`.
  std::map<std::string, int32_t> added_tokens_[2];
  bool needs_nfc_ = false;
  std::vector<Splitter> splitters_;
  Ids prefix_;
  Ids suffix_;
};
