import matplotlib.pyplot as plt

plt.bar(["a", "b", "c"], [3, 1, 2], color="#ff0000")
plt.show()
plt.savefig("after.png")
plt.plot([1, 4, 9], color="#0000ff", linewidth=9)
plt.show()
plt.show()
print("drawn")
