// Scores histories with an exported recommender, with no Python in the process.
//
//   serve model.pt2 "3 17 42" "8 1"
//
// Each argument is one history of item numbers. Prints a line of ten item:score pairs for each.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void append_history(const std::string& text, int64_t item_count, std::vector<int64_t>& items) {
  std::istringstream words(text);
  const size_t before = items.size();
  bool valid = true;
  for (int64_t item; words >> item; items.push_back(item)) valid &= item >= 0 && item < item_count;
  if (!valid || !words.eof() || items.size() == before) {
    throw std::invalid_argument("a history must be item numbers from 0 to " + std::to_string(item_count - 1) +
                                ", got \"" + text + "\"");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: serve MODEL.pt2 \"ITEM ITEM ...\" ...");
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  auto metadata = model.get_metadata();
  const at::Device device(metadata.at("AOTI_DEVICE_KEY"));

  std::vector<int64_t> items, offsets{0};
  for (int i = 2; i < argc; ++i) {
    append_history(argv[i], std::stoll(metadata.at("items")), items);
    offsets.push_back(items.size());
  }
  const at::Tensor scores = model.run({at::tensor(items).to(device), at::tensor(offsets).to(device)})[0].cpu();

  const auto [values, best] = scores.topk(std::min<int64_t>(10, scores.size(1)));
  for (int64_t user = 0; user < best.size(0); ++user) {
    for (int64_t i = 0; i < best.size(1); ++i) {
      std::cout << (i ? " " : "") << best[user][i].item<int64_t>() << ':' << values[user][i].item<float>();
    }
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
