#include "tokenizer.h"

#include <utf8proc.h>

#include <nlohmann/json.hpp>
#include <optional>

namespace {

using nlohmann::json;

// This is GPT-2's pattern, by which a ByteLevel step splits.
constexpr char kByteLevelPattern[] = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

void support(bool condition, const std::string& part) {
  if (condition) return;
  throw std::runtime_error("This example cannot run the model's tokenizer, because of its " + part + ".");
}

bool is_unset(const json& object, const char* key) {
  const json value = object.value(key, json());
  return value.is_null() || value == false || value == "";
}

// Returns the steps of a stage, which may be null, one step, or a sequence of them under `key`.
std::vector<json> steps_of(const json& stage, const char* key) {
  if (stage.is_null()) return {};
  if (stage.at("type") == "Sequence") return stage.at(key);
  return {stage};
}

const utf8proc_uint8_t* utf8(std::string_view text) { return reinterpret_cast<const utf8proc_uint8_t*>(text.data()); }

std::vector<int32_t> characters_of(std::string_view text) {
  std::vector<int32_t> characters;
  while (!text.empty()) {
    const auto size = utf8proc_iterate(utf8(text), text.size(), &characters.emplace_back());
    if (size < 0) throw std::runtime_error("The text is not UTF-8.");
    text.remove_prefix(size);
  }
  return characters;
}

bool is_nfc(std::string_view text) {
  utf8proc_uint8_t* composed = nullptr;
  const auto options = utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  const auto size = utf8proc_map(utf8(text), text.size(), &composed, options);
  const bool is_same = size >= 0 && text == std::string_view(reinterpret_cast<char*>(composed), size);
  free(composed);
  return is_same;
}

// A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 up.
// Returns nothing if the token has any other character.
std::optional<std::string> bytes_spelled_by(const std::string& token) {
  static const auto byte_of_character = [] {
    std::unordered_map<int32_t, char> table;
    int32_t next_stand_in = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      table[is_printable ? byte : next_stand_in++] = static_cast<char>(byte);
    }
    return table;
  }();
  std::string bytes;
  for (const int32_t character : characters_of(token)) {
    const auto found = byte_of_character.find(character);
    if (found == byte_of_character.end()) return std::nullopt;
    bytes += found->second;
  }
  return bytes;
}

// A merge is a pair of tokens, or in older files one string with a space between them.
std::pair<std::string, std::string> halves_of(const json& merge) {
  if (merge.is_array()) return {merge.at(0), merge.at(1)};
  const std::string both = merge;
  const size_t space = both.find(' ');
  return {both.substr(0, space), both.substr(space + 1)};
}

}  // namespace

Tokenizer::Tokenizer(const std::string& tokenizer_json) {
  const json file = json::parse(tokenizer_json);
  const std::vector<json> decoders = steps_of(file.at("decoder"), "decoders");
  support(decoders.size() == 1 && decoders[0].at("type") == "ByteLevel", "decoder, which is not ByteLevel");
  read_normalizer(file.at("normalizer"));
  read_pre_tokenizer(file.at("pre_tokenizer"));
  read_post_processor(file.at("post_processor"));
  read_model(file.at("model"));
  for (const json& token : file.at("added_tokens")) read_added_token(token);
}

void Tokenizer::read_model(const json& model) {
  support(model.value("type", "") == "BPE", "model, which is not BPE");
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    support(is_unset(model, option), option);
  }
  prefers_whole_words_ = !is_unset(model, "ignore_merges");
  has_unknown_token_ = !is_unset(model, "unk_token");

  const json& vocabulary = model.at("vocab");
  for (const auto& [token, id] : vocabulary.items()) {
    const std::optional<std::string> bytes = bytes_spelled_by(token);
    if (bytes) id_of_bytes_[*bytes] = id;
    bytes_of_id_[id] = bytes.value_or(token);
  }
  int32_t rank = 0;
  for (const json& merge : model.at("merges")) {
    const auto [left, right] = halves_of(merge);
    merges_[{vocabulary.at(left), vocabulary.at(right)}] = {.rank = rank++, .result = vocabulary.at(left + right)};
  }
}

void Tokenizer::read_added_token(const json& token) {
  const std::string text = token.at("content");
  for (const char* option : {"lstrip", "rstrip", "single_word"}) {
    support(is_unset(token, option), std::string(option) + " on " + text);
  }
  const bool is_normalized = token.at("normalized");
  support(!text.empty() && (!is_normalized || !needs_nfc_ || is_nfc(text)), "added token '" + text + "'");
  added_tokens_[is_normalized][text] = token.at("id");
  bytes_of_id_[token.at("id")] = token.at("special") ? "" : text;
}

void Tokenizer::read_normalizer(const json& normalizer) {
  for (const json& step : steps_of(normalizer, "normalizers")) {
    support(step.at("type") == "NFC", "normalizer " + step.at("type").dump());
    needs_nfc_ = true;
  }
}

void Tokenizer::read_pre_tokenizer(const json& pre_tokenizer) {
  std::vector<json> steps = steps_of(pre_tokenizer, "pretokenizers");
  support(!steps.empty() && steps.back().at("type") == "ByteLevel", "pre-tokenizer, which does not end in ByteLevel");
  const json byte_level = steps.back();
  steps.pop_back();
  for (const json& step : steps) {
    if (step.at("type") == "Digits") {
      splitters_.push_back({Pattern(step.at("individual_digits") ? R"(\p{N})" : R"(\p{N}+)"), /*keeps_gaps=*/true});
      continue;
    }
    support(step.at("type") == "Split" && step.at("pattern").contains("Regex"), "pre-tokenizer " + step.dump());
    const bool keeps_gaps = step.at("behavior") == "Isolated";
    support(keeps_gaps || (step.at("behavior") == "Removed" && step.at("invert")), "pre-tokenizer " + step.dump());
    splitters_.push_back({Pattern(step.at("pattern").at("Regex").get<std::string>()), keeps_gaps});
  }
  support(is_unset(byte_level, "add_prefix_space"), "add_prefix_space");
  if (byte_level.value("use_regex", true)) splitters_.push_back({Pattern(kByteLevelPattern), /*keeps_gaps=*/true});
}

void Tokenizer::read_post_processor(const json& post_processor) {
  for (const json& step : steps_of(post_processor, "processors")) {
    if (step.at("type") == "ByteLevel") continue;  // This one changes only offsets.
    const bool is_first_template = step.at("type") == "TemplateProcessing" && prefix_.empty() && suffix_.empty();
    support(is_first_template, "post-processor " + step.at("type").dump());
    Ids* side = &prefix_;
    for (const json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        side = &suffix_;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const int32_t id : step.at("special_tokens").at(name).at("ids")) side->push_back(id);
    }
  }
}

void Tokenizer::check(const std::string& checks_json) const {
  for (const json& check : json::parse(checks_json)) {
    support(encode(check.at("text").get<std::string>()) == check.at("ids").get<Ids>(), "other files, which change it");
  }
}

std::string Tokenizer::bytes_of(int32_t token) const {
  const auto found = bytes_of_id_.find(token);
  return found == bytes_of_id_.end() ? "" : found->second;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  check_text(text);
  Ids ids = prefix_;
  encode_with_added_tokens(text, /*pass=*/0, ids);
  ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return ids;
}

// These libraries may know another version of Unicode than the tokenizers library does. So a text is refused where that
// could matter: if it has a character that is newer than theirs, or if normalizing would change it.
void Tokenizer::check_text(std::string_view text) const {
  characters_of(text);  // This refuses invalid UTF-8, which Oniguruma must not see.
  static const Pattern unassigned(R"(\p{Cn})");
  if (!unassigned.matches(text).empty()) throw std::runtime_error("The text has an unassigned character.");
  if (needs_nfc_ && !is_nfc(text)) throw std::runtime_error("The text is not in the form NFC. Normalize it first.");
}

// Cuts the text at its first added token, again and again. Of two that start together, the longer one counts.
void Tokenizer::encode_with_added_tokens(std::string_view text, size_t pass, Ids& ids) const {
  if (pass == std::size(added_tokens_)) return encode_plain(text, /*step=*/0, ids);
  size_t done = 0;
  for (size_t start = 0; start < text.size();) {
    const std::pair<const std::string, int32_t>* longest = nullptr;
    // The map is sorted, so the tokens that share a first byte are together, and each follows its own prefixes.
    auto candidate = added_tokens_[pass].lower_bound(std::string(1, text[start]));
    for (; candidate != added_tokens_[pass].end() && candidate->first[0] == text[start]; ++candidate) {
      if (text.substr(start).starts_with(candidate->first)) longest = &*candidate;
    }
    if (!longest) {
      ++start;
      continue;
    }
    encode_with_added_tokens(text.substr(done, start - done), pass + 1, ids);
    ids.push_back(longest->second);
    start += longest->first.size();
    done = start;
  }
  encode_with_added_tokens(text.substr(done), pass + 1, ids);
}

// Each splitter cuts up the pieces of the one before.
void Tokenizer::encode_plain(std::string_view text, size_t step, Ids& ids) const {
  if (text.empty()) return;
  if (step == splitters_.size()) return encode_word(text, ids);
  const Splitter& splitter = splitters_[step];
  for (const std::string_view match : splitter.pattern.matches(text)) {
    const size_t gap = match.data() - text.data();
    if (splitter.keeps_gaps) encode_plain(text.substr(0, gap), step + 1, ids);
    encode_plain(match, step + 1, ids);
    text.remove_prefix(gap + match.size());
  }
  if (splitter.keeps_gaps) encode_plain(text, step + 1, ids);
}

// Starts from the word's bytes, and keeps joining the two neighbours whose merge has the lowest rank.
void Tokenizer::encode_word(std::string_view word, Ids& ids) const {
  if (const auto whole = id_of_bytes_.find(std::string(word)); prefers_whole_words_ && whole != id_of_bytes_.end()) {
    ids.push_back(whole->second);
    return;
  }
  Ids parts;
  for (const char byte : word) {
    // Without an unknown token, the tokenizers library leaves out a byte that the vocabulary lacks.
    const auto found = id_of_bytes_.find(std::string(1, byte));
    support(found != id_of_bytes_.end() || !has_unknown_token_, "unknown token");
    if (found != id_of_bytes_.end()) parts.push_back(found->second);
  }
  while (true) {
    const Merge* best = nullptr;
    size_t best_index = 0;
    for (size_t index = 0; index + 1 < parts.size(); ++index) {
      const auto merge = merges_.find({parts[index], parts[index + 1]});
      if (merge == merges_.end() || (best && best->rank <= merge->second.rank)) continue;
      best = &merge->second;
      best_index = index;
    }
    if (!best) break;
    parts[best_index] = best->result;
    parts.erase(parts.begin() + best_index + 1);
  }
  ids.insert(ids.end(), parts.begin(), parts.end());
}
