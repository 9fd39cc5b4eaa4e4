import matplotlib.pyplot as plt

plt.bar(["a", "b", "c"], [3, 1, 2], color="#ff0000")
plt.show()
plt.title("Bars")
plt.tight_layout()
plt.gcf().savefig("after.png")
plt.show()
plt.savefig("again.png")
plt.plot([1, 4, 9], color="#0000ff", linewidth=9)
plt.show()
plt.show()
print("drawn")
