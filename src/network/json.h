// Reading JSON that may be damaged: each access checks the type and the range, and an error says where it was.
#pragma once

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "require.h"

namespace spconv::detail {

inline nlohmann::json parse_json(std::string_view text, const char* what) {
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    refuse(what, " is not valid JSON: ", std::string_view(error.what()).substr(0, 200));
  }
}

// A view of one value. It never copies or prints the value, since the library does both by recursion.
class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  const std::string& path() const { return path_; }

  bool has(const std::string& key) const { return object().contains(key); }

  Field operator[](const std::string& key) const {
    require(has(key), path_, " has no \"", key, "\"");
    return {value_->at(key), path_ + "." + key};
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> keys;
    for (const auto& item : object().items()) keys.push_back(item.key());
    return keys;
  }

  std::vector<Field> list() const {
    require(value_->is_array(), path_, " must be a list");
    std::vector<Field> items;
    for (const nlohmann::json& item : *value_) {
      items.emplace_back(item, path_ + "[" + std::to_string(items.size()) + "]");
    }
    return items;
  }

  const std::string& text() const {
    require(value_->is_string(), path_, " must be a string");
    return value_->get_ref<const std::string&>();
  }

  // The position of the text among the choices.
  int choice(std::initializer_list<std::string_view> choices) const {
    const auto* found = std::find(choices.begin(), choices.end(), text());
    require(found != choices.end(), path_, " is \"", text(), "\", which is unknown");
    return static_cast<int>(found - choices.begin());
  }

  // False if the key is absent.
  bool flag(const std::string& key) const {
    if (!has(key)) return false;
    require(value_->at(key).is_boolean(), path_, ".", key, " must be true or false");
    return value_->at(key).get<bool>();
  }

  int64_t integer(int64_t low = 0, int64_t high = std::numeric_limits<int64_t>::max()) const {
    require(value_->is_number_unsigned(), path_, " must be an integer from ", low, " to ", high);
    const auto value = value_->get<uint64_t>();
    require(value >= static_cast<uint64_t>(low) && value <= static_cast<uint64_t>(high), path_, " is ", value,
            "; it must be from ", low, " to ", high);
    return static_cast<int64_t>(value);
  }

  std::vector<int64_t> integers() const {
    std::vector<int64_t> values;
    for (const Field& item : list()) values.push_back(item.integer());
    return values;
  }

  double number() const {
    require(value_->is_number() && std::abs(value_->get<double>()) <= std::numeric_limits<float>::max(), path_,
            " must be a number within the range of fp32");
    return value_->get<double>();
  }

 private:
  const nlohmann::json& object() const {
    require(value_->is_object(), path_, " must be an object");
    return *value_;
  }

  const nlohmann::json* value_;
  std::string path_;
};

}  // namespace spconv::detail
